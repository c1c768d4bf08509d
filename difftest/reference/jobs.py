"""The jobs that the driver calls, by name, in a session on the reference's interpreter."""

from __future__ import annotations

import dataclasses
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from difftest.reference import agreement, planning, replay, texts, together, without_replay
from difftest.reference.captured import Rows
from difftest.reference.model import ReferenceModel
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput, PlanRequest
from difftest.trace.task import Task


def build_tiny(model_type: str, config: dict[str, Any], out: str, task: Task | None = None) -> None:
    from difftest.checkpoint.tiny import build

    build(model_type, config, Path(out), task or "generate")


def check(model: str, **options: Any) -> dict[str, Any]:
    from difftest.checkpoint import check as checks

    return dataclasses.asdict(checks.check(model, **options))


def dequantise(folder: str, out: str) -> str | None:
    from difftest.checkpoint.dequantise import dequantised

    copy = dequantised(Path(folder), Path(out))
    return None if copy is None else str(copy)


def plan(folder: str) -> None:
    """Write plan.json for the plan request in `folder`."""
    records.write(Path(folder, "plan.json"), planning.make_plan(reference_in(folder), Path(folder)))


def measure(folder: str, plan: str, root: str, job: str, released: list[str]) -> None:
    """Compare a capture with the plan's reference (transformers, another engine or itself), and write replay.json."""
    planned, capture = records.read(Path(plan), Plan), Capture(Path(root), job)
    if planned.peer is not None:
        measured = without_replay.compare_with_peer(planned, capture, Capture(Path(folder, "peer")))
    elif planned.reference is None:
        measured = without_replay.compare_with_itself(planned, capture)
    else:
        measured = replay.measure(reference_in(folder), planned, capture, set(released))
    if engine_ids := capture.processed().ids:
        peer_ids = Capture(Path(folder, "peer")).processed().ids if planned.peer else {}
        measured.decoded = texts.differing(reference_in(folder).frontend.tokenizer, planned, engine_ids, peer_ids)
    records.write(capture.folder / "replay.json", measured)


def run_alone(folder: str, plan: str) -> list[dict[str, Any]]:
    """Return the reference's log-probabilities for each input, as an `Agreement` of the reference with itself."""
    reference, planned = reference_in(folder), records.read(Path(plan), Plan)

    def against_itself(item: PlannedInput) -> dict[str, Any]:
        length = len(item.all_ids)
        run = partial(agreement.run_alone, reference, planned, item, length, encoded={})
        exact, rounded = run("float32"), run(planned.dtype)
        rows = torch.arange(length)
        return dataclasses.asdict(agreement.measure(item, Rows(exact.logits, rows, rows), exact, rounded))

    dtypes = {"float32", planned.dtype}
    return together.each(
        reference, planned, against_itself, planned.inputs, dtypes=dtypes, doing="reference pass", passes=len(dtypes)
    )


@lru_cache(maxsize=1)
def reference_in(folder: str) -> ReferenceModel:
    """Return the reference for the plan request in `folder`. The latest one stays loaded between jobs."""
    return ReferenceModel(records.read(Path(folder, "plan-request.json"), PlanRequest), Path(folder))
