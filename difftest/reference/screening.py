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
_EARLY, _BEYOND_WORST = ((0, 1), (1, 16)), 1.5
"""Ranges of positions at which a trained model's rounding is several times the median, above all at the attention sink.

There a row must also be this many times further off than the worst such row of the case's inputs, which are replayed.
"""
_NOT_ROUNDING = 20.0
"""A row of the case's inputs that is this many times the median may be a fault, so it raises no limit."""
_SHORT = 160
"""The longest input that is replayed on a large model without standing out."""


@dataclass(frozen=True)
class Errors:
    """One input's relative error per row, for each of the tensors that could be compared."""

    rows: dict[str, torch.Tensor]
    positions: dict[str, torch.Tensor]
    last: torch.Tensor | None
    """The engine's output of the last block."""


def errors_of(
    reference: ReferenceModel, plan: Plan, planned: PlannedInput, captured: CapturedInput, length: int, folder: Path
) -> Errors:
    alone = agreement.run_alone(
        reference, plan, planned, len(planned.all_ids), "float32", reference.processor_outputs(planned), None, folder
    )
    found, positions, last = {}, {}, None
    for block, ours in [*alone.blocks.items()][-1:]:
        if slots := captured.slots(block, "out", 0, range(length)):
            layout, values = slot_values(slots)
            options, wanted = [*conventions.candidates(values)], picked(ours, layout.positions)[:]
            if scale := conventions.stream_scale(options, wanted):
                options = [option.divided_by(scale) for option in options]
            if best := conventions.best(options, wanted, captured.split_experts):
                last = best.worst(wanted)[0]
                found["block"], positions["block"] = conventions.relative_error(last, wanted), layout.positions
    stored: list[Rows] = [r for key in (keys.ALL_LOGITS, keys.SAMPLED_LOGITS) for r in captured.stored(key)]
    logits, errors = [own for rows in stored if len((own := rows.computed(length)).values)], []
    for rows in logits:
        width = min(rows.values.shape[1], alone.logits.shape[1], plan.tokens or 1 << 30)
        wanted_logits = narrowed(picked(alone.logits, rows.positions), width)
        errors.append(conventions.relative_error(narrowed(rows.values, width), wanted_logits))
    if logits:
        found["logits"], positions["logits"] = torch.cat(errors), torch.cat([rows.positions for rows in logits])
    return Errors({name: error.nan_to_num(torch.inf) for name, error in found.items()}, positions, last)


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

    limits = {kind: _limits(kind, median, [errors[p.name] for p in own]) for kind, median in typical.items()}
    scores = {planned.name: _score(errors[planned.name], limits) for planned in stress}

    def score(planned: PlannedInput) -> float:
        return scores[planned.name]

    def is_copy(planned: PlannedInput, of: PlannedInput) -> bool:
        """Return whether the engine gave two requests with the same ids the same result, so that one replay serves."""
        one, other = errors[planned.name], errors[of.name]
        same = (planned.all_ids, planned.media, planned.adapter) == (of.all_ids, of.media, of.adapter)
        if not same or one.last is None or other.last is None:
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
        if not score(planned) <= 1 and not any(is_copy(planned, other) for other in chosen.values()):
            chosen[planned.name] = planned
    return [*chosen]


def _limits(kind: str, median: float, own: list[Errors]) -> torch.Tensor:
    """Return the error above which a row stands out, by position. The last entry serves for all later positions."""
    limits = torch.full((_EARLY[-1][1] + 1,), _STANDS_OUT * median)
    for errors in (errors for errors in own if kind in errors.rows):
        rows, positions = errors.rows[kind], errors.positions[kind]
        for start, stop in _EARLY:
            if len(early := rows[(positions >= start) & (positions < stop) & (rows < _NOT_ROUNDING * median)]):
                limits[start:stop].clamp_(min=_BEYOND_WORST * float(early.max()))
    return limits


def _score(errors: Errors, limits: Mapping[str, torch.Tensor]) -> float:
    """Return the worst row's error as a share of its limit."""
    if "block" not in errors.rows:
        return torch.inf
    shares = (rows / limits[k][errors.positions[k].clamp(max=_EARLY[-1][1])] for k, rows in errors.rows.items())
    return max(float(share.max()) for share in shares)
