"""Find the rejected drafts in a capture, so that each is replayed on its own path, and add their rows to the replay.

The replay of an input follows the rows that were accepted. A rejected row saw the same tokens up to its verify step,
and then the drafts above it, so it is measured as the end of a second input that has those ids.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from difftest.findings import Gap, Stage
from difftest.reference.captured import CapturedInput
from difftest.reference.step_files import CapturedSteps
from difftest.trace.capture import ROW_KINDS
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Replay, Routing, Series
from difftest.trace.speculation import path_to

_MOST_PATHS, _LEAST_TOKENS = 24, 1024
"""Each path costs a replay. Together they get half as many tokens as the inputs have, and at least this many."""


@dataclass(frozen=True)
class DraftPath:
    planned: PlannedInput
    """The input, with the drafts of this path in place of its later tokens."""
    first: int
    """The position of the first row that no other path has."""
    step: int
    """The verify step's number among the input's steps."""
    time: int
    """Its number among all steps."""

    def captured(self, steps: CapturedSteps, plan: Plan) -> CapturedInput:
        """Return the input's tensors as they were after the verify step, had this path been accepted."""
        earlier = copy.copy(steps)
        earlier.ranks = {rank: {n: s for n, s in own.items() if n <= self.time} for rank, own in steps.ranks.items()}
        return CapturedInput(earlier, self.planned, plan.inputs)


def rejected(
    plan: Plan, captures: Mapping[str, CapturedInput], lengths: Mapping[str, int], replay: Replay
) -> list[DraftPath]:
    """Return the paths to replay, shortest first. Add a gap to `replay` for those that are left out."""
    inputs = [planned for planned in plan.inputs if not planned.group and lengths[planned.name]]
    found = [path for p in inputs for path in _paths(p, captures[p.name], lengths[p.name])]
    room = max(_LEAST_TOKENS, sum(len(planned.all_ids) for planned in inputs) // 2)
    chosen: list[DraftPath] = []
    if plan.effort == "deep":
        return found
    for path in sorted(found, key=lambda path: len(path.planned.all_ids))[:_MOST_PATHS]:
        if (room := room - len(path.planned.all_ids)) >= 0 or not chosen:
            chosen.append(path)
    if left := len(found) - len(chosen):
        reason = f"{left} of {len(found)} paths of rejected drafts were not replayed. Effort deep replays them all."
        replay.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
    return chosen


def without_states(plan: Plan) -> Plan:
    """Return the plan for a path's replay. An engine keeps no state of a rejected draft."""
    shapes = plan.cache_shapes.items()
    return replace(plan, cache_shapes={n: {k: v for k, v in kinds.items() if k in ROW_KINDS} for n, kinds in shapes})


def _paths(planned: PlannedInput, captured: CapturedInput, length: int) -> Iterator[DraftPath]:
    for number, time, span, accepted in captured.verify_steps():
        assert span.parents is not None
        if not len(planned.ids) <= span.start < length:
            continue
        seen = set(accepted)
        for leaf in (row for row in range(len(span.parents)) if row not in span.parents):
            # Rows past the request's last token are discarded whatever they hold.
            rows = path_to(span.parents, leaf)[: len(planned.all_ids) - span.start]
            if new := [depth for depth, row in enumerate(rows) if row not in seen]:
                seen.update(rows)
                ids = planned.all_ids[len(planned.ids) : span.start] + [span.ids[row] for row in rows]
                # Only inputs of the least effort count towards the end-to-end figures.
                yield DraftPath(replace(planned, decode_ids=ids, effort="standard"), span.start + new[0], number, time)


def merge(replay: Replay, measured: Replay, path: DraftPath) -> None:
    """Append the rows of the path's rejected drafts in `measured` to the same tensors in `replay`."""
    name = path.planned.name
    waiting: dict[tuple[str, int | None], list[Series]] = {}
    for series in (series for series in replay.series if series.input == name):
        waiting.setdefault((series.key, _holder(series)), []).append(series)
    for series in measured.series:
        if same := waiting.get((series.key, _holder(series))):
            same[0].rejected += _extend(same[0], series, path)
            same.append(same.pop(0))  # a module that is called twice has two series
    routings = {routing.point: routing for routing in replay.routings if routing.input == name}
    for routing in (routing for routing in measured.routings if routing.point in routings):
        _extend(own := routings[routing.point], routing, path)
        own.choices = routing.choices | own.choices
        own.compared_ties += [position for position in routing.compared_ties if position >= path.first]


def _holder(series: Series) -> int | None:
    return series.rank if series.side in ROW_KINDS else None


def _extend(record: Series | Routing, more: Series | Routing, path: DraftPath) -> int:
    """Append the rejected rows of `more` to each per-row field of `record`. Return their number."""
    places = enumerate(zip(more.positions, more.steps, strict=True))
    rows = [row for row, (position, step) in places if position >= path.first and step == path.step]
    sizes = len(record.positions), len(more.positions)
    for name in (field.name for field in fields(record) if field.name not in ("reached", "compared_ties")):
        ours: Any = getattr(record, name)
        theirs: Any = getattr(more, name)
        if _is_per_row(ours, sizes[0]):  # some figures are measured for one series and not for the other
            setattr(record, name, [*ours, *(theirs[row] if _is_per_row(theirs, sizes[1]) else 0 for row in rows)])
    return len(rows)


def _is_per_row(value: Any, rows: int) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and len(value) == rows
