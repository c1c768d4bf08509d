"""The jobs that bisect calls, by name, in a session on the reference's interpreter."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from difftest.engines.hf import encoding
from difftest.reference.captured import CapturedInput
from difftest.reference.conventions import relative_error
from difftest.reference.jobs import reference_in
from difftest.reference.model import ReferenceModel
from difftest.reference.quantised import QuantisedKernels
from difftest.reference.replay import usable_length
from difftest.reference.step_files import CapturedSteps
from difftest.reference.submodules.measuring import PartReplay
from difftest.reference.submodules.walk import SiteWalk
from difftest.trace import keys, records
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Replay, Series
from difftest.trace.submodules import Site, SubmoduleTrace


def inside(folder: str, plan: str, root: str, job: str, part: str, inputs: list[str], released: list[str]) -> Any:
    """Measure every site of `part` on the named inputs, and return a `SubmoduleTrace` as a dict."""
    reference, planned, found = reference_in(folder), records.read(Path(plan), Plan), SubmoduleTrace()
    point = next(point for point in planned.points if point.name == part)
    runs = sorted(_captured(planned, Capture(Path(root), job), inputs), key=lambda run: -run[2])
    replays = [PartReplay(reference, planned, point, *run, released) for run in runs]
    # The longest input gives the most reliable answer.
    incomparable = replays[0].incomparable() if replays else set()
    quantised = QuantisedKernels(reference.request.checkpoint, planned, Capture(Path(root), job).aligned())
    for replay in replays:
        replay.add_to(found, incomparable, quantised)
    hidden = replays[-1].hidden_sources(incomparable) if replays else {}
    for measurement in found.measurements:
        measurement.hidden = hidden.get(measurement.site, [])
    return dataclasses.asdict(found)


def values(folder: str, plan: str, sites: list[dict[str, Any]], inputs: list[str], out: str) -> None:
    """Write the reference's values at `sites`, from a float32 pass without injection, to the safetensors file `out`."""
    reference, planned = reference_in(folder), records.read(Path(plan), Plan)
    wanted, model = set(records.build(list[Site], sites)), reference.model("float32")
    points = [point for point in planned.points if any(site.point == point.name for site in wanted)]
    found: dict[str, torch.Tensor] = {}

    def keep(name: str, site: Site, rows: torch.Tensor) -> None:
        if site in wanted:
            dtype = torch.float32 if site.side == "routes" else getattr(torch, planned.dtype)
            found[keys.join(name, site.key)] = rows.to("cpu", dtype, copy=True).contiguous()

    for item in (item for item in planned.inputs if item.name in inputs):
        with ExitStack() as stack:
            for point in points:
                stack.enter_context(SiteWalk(model, point, len(item.all_ids), partial(keep, item.name)).watching())
            _logits(reference, "float32", item)
    save_file(found, out)


def logits(folder: str, plan: str, jobs: list[list[str]], inputs: list[str]) -> Any:
    """Compare each job's logits with the reference's, without injection.

    Each of `jobs` is a capture's root and a job name. The result has a list of `Series` dicts for each job.
    """
    reference, planned = reference_in(folder), records.read(Path(plan), Plan)
    alone = {
        item.name: [_logits(reference, dtype, item) for dtype in dict.fromkeys(("float32", planned.dtype))]
        for item in planned.inputs
        if item.name in inputs
    }
    found: list[list[Any]] = []
    for root, job in jobs:
        found.append([])
        for item, captured, length in _captured(planned, Capture(Path(root), job), inputs):
            for rows in captured.rows(keys.ALL_LOGITS)[:1]:
                rows = rows.computed(length)
                width = min(rows.values.shape[1], alone[item.name][0].shape[1], planned.tokens or rows.values.shape[1])
                exact, rounded = (alone[item.name][index][rows.positions, :width] for index in (0, -1))
                series = Series(
                    input=item.name,
                    point=planned.head,
                    side="logits",
                    order=0,
                    dtype=planned.dtype,
                    positions=rows.positions.tolist(),
                    steps=rows.steps.tolist(),
                    error=relative_error(rows.values[:, :width], exact).tolist(),
                    noise=relative_error(rounded, exact).nan_to_num(0.0).tolist(),
                )
                found[-1] += [dataclasses.asdict(series)] if series.error else []
    return found


def _captured(plan: Plan, capture: Capture, inputs: list[str]) -> Iterator[tuple[PlannedInput, CapturedInput, int]]:
    """Yield each named input that has usable positions, with its captured tensors and its usable length."""
    steps = CapturedSteps(capture)
    for planned in (planned for planned in plan.inputs if planned.name in inputs):
        captured = CapturedInput(steps, planned, plan.inputs)
        if length := usable_length(planned, captured, Replay()):
            yield planned, captured, length


def _logits(reference: ReferenceModel, dtype: str, planned: PlannedInput) -> torch.Tensor:
    """Return the reference's logits without injection, [tokens, vocabulary]."""
    model = reference.model(dtype)
    encoded = reference.processor_outputs(planned)
    with torch.no_grad(), reference.adapter(planned.adapter):
        return encoding.logits(model, planned.all_ids, encoded)[0].cpu()
