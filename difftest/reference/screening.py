"""Choose which inputs of the stress workload to replay, since replaying all of them would cost too much.

Each is compared end to end with one float32 pass of the reference, on the last block's output and on the logits. That
error includes the rounding of every layer, so it decides no verdict: it only selects the inputs that stand out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from difftest.reference import agreement, conventions
from difftest.reference.captured import CapturedInput, Rows, slot_values
from difftest.reference.model import ReferenceModel
from difftest.reference.tables import narrowed, picked
from difftest.trace import keys
from difftest.trace.plan import Plan, PlannedInput

_STANDS_OUT = 3.0
"""An input is replayed if any of its rows is this many times further off than the median row of the case's inputs."""
_LEAST_ERROR = 1e-5
"""The median counts as at least this, which is below what the replay allows in float32."""
_SHORT = 160
"""The longest input that is replayed on a large model without standing out."""


@dataclass(frozen=True)
class Errors:
    """One input's relative error per row, for each of the tensors that could be compared."""

    rows: dict[str, torch.Tensor]
    last: torch.Tensor | None
    """The engine's output of the last block."""


def errors_of(
    reference: ReferenceModel, plan: Plan, planned: PlannedInput, captured: CapturedInput, length: int, folder: Path
) -> Errors:
    alone = agreement.run_alone(
        reference, plan, planned, len(planned.all_ids), "float32", reference.encode_images(planned), None, folder
    )
    found, last = {}, None
    for block, ours in [*alone.blocks.items()][-1:]:
        if slots := captured.slots(block, "out", 0, range(length)):
            layout, values = slot_values(slots)
            options, wanted = [*conventions.candidates(values)], picked(ours, layout.positions)[:]
            if scale := conventions.stream_scale(options, wanted):
                options = [option.divided_by(scale) for option in options]
            if best := conventions.best(options, wanted):
                last = best.worst(wanted)[0]
                found["block"] = conventions.relative_error(last, wanted)
    logits: list[Rows] = [r for key in (keys.ALL_LOGITS, keys.SAMPLED_LOGITS) for r in captured.stored(key)]
    errors = []
    for rows in (own for rows in logits if len((own := rows.computed(length)).values)):
        width = min(rows.values.shape[1], alone.logits.shape[1], plan.tokens or 1 << 30)
        wanted_logits = narrowed(picked(alone.logits, rows.positions), width)
        errors.append(conventions.relative_error(narrowed(rows.values, width), wanted_logits))
    found |= {"logits": torch.cat(errors)} if errors else {}
    return Errors({name: error.nan_to_num(torch.inf) for name, error in found.items()}, last)


def select(plan: Plan, errors: Mapping[str, Errors], preempted: set[str]) -> list[str]:
    """Return the inputs to replay: those that stand out, and a sample of each part of the workload.

    `errors` has every input that ran, including the case's own.
    """
    assert plan.stress is not None
    inputs = [planned for planned in plan.inputs if planned.name in errors]
    stress, own = [p for p in inputs if p.group], [p for p in inputs if not p.group]
    typical = {}
    for kind in {kind for found in errors.values() for kind in found.rows}:
        rows = ([errors[p.name].rows[kind] for p in part if kind in errors[p.name].rows] for part in (own, stress))
        typical[kind] = max(_LEAST_ERROR, min(float(torch.cat(part).median()) for part in rows if part))

    def score(planned: PlannedInput) -> float:
        rows = errors[planned.name].rows
        return max(float(rows[kind].max()) / typical[kind] for kind in rows) if "block" in rows else torch.inf

    def is_copy(planned: PlannedInput, of: PlannedInput) -> bool:
        """Return whether the engine gave two requests with the same ids the same result, so that one replay serves."""
        one, other = errors[planned.name], errors[of.name]
        if (planned.all_ids, planned.media) != (of.all_ids, of.media) or one.last is None or other.last is None:
            return False
        if one.last.shape != other.last.shape or not score(planned) <= 1.1 * score(of):
            return False
        logits = [float(side.rows["logits"].max()) for side in (one, other) if "logits" in side.rows]
        alike = max(logits, default=0) <= 1.5 * max(min(logits, default=0), typical.get("logits", 0))
        return alike and float(conventions.relative_error(one.last, other.last).max()) <= typical["block"]

    groups: dict[object, list[PlannedInput]] = {}
    for planned in stress:
        if plan.stress.small_model or len(planned.all_ids) <= _SHORT:
            groups.setdefault((planned.group, planned.name in preempted), []).append(planned)
    # The last request of a batch is in the rows that only a wide batch has.
    chosen = {p.name: p for group in groups.values() for p in (max(group, key=score), group[-1])}
    for planned in sorted(stress, key=score, reverse=True):
        if not score(planned) <= _STANDS_OUT and not any(is_copy(planned, other) for other in chosen.values()):
            chosen[planned.name] = planned
    return [*chosen]
