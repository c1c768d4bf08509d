"""Reassemble one input's tensors from an engine's step files.

An engine runs an input over several steps (prefill chunks, then decode), and a step may batch it with other requests.
The replay runs it as a single prefill. So each tensor's rows are cut out of the steps and concatenated in step order.
Where a preempted request computes a position again, the later rows count.
Of a verify step, the rows of the accepted drafts count. `draft_paths` measures the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

from difftest.reference.conventions import SLOTS
from difftest.reference.disk import Extent, joined
from difftest.reference.step_files import CapturedSteps, StepFiles
from difftest.reference.tables import Lazy, Table, picked
from difftest.trace import keys
from difftest.trace.capture import CROSS_KINDS, Span
from difftest.trace.plan import PlannedInput
from difftest.trace.ranges import runs
from difftest.trace.replay import StepTaken
from difftest.trace.speculation import deepest_path, matching_path

FROM_PREFIX_CACHE = -1
"""The step number of a row that another request computed, and that this request took from the prefix cache."""


_EVERY_POSITION = range(1 << 62)

_RowRun = tuple[int, int, int]
"""Consecutive rows of a step's tensor: (first row, its position, number of rows)."""

Values = TypeVar("Values", bound=Table, covariant=True)


@dataclass(frozen=True)
class Rows(Generic[Values]):
    """The rows of a tensor, with the token position and the engine step of each. All three share their first axis."""

    values: Values
    positions: torch.Tensor
    steps: torch.Tensor

    def where(self, keep: torch.Tensor) -> Rows[Values]:
        if bool(keep.all()):
            return self
        values: Any = picked(self.values, keep.nonzero()[:, 0]) if isinstance(self.values, Lazy) else self.values[keep]
        return Rows(values, self.positions[keep], self.steps[keep])

    def computed(self, length: int) -> Rows[Values]:
        """Return the rows before position `length`, without those that came from the prefix cache."""
        return self.where((self.positions < length) & (self.steps != FROM_PREFIX_CACHE))

    def read(self) -> Rows[torch.Tensor]:
        return Rows(self.values[:], self.positions, self.steps)


@dataclass(frozen=True)
class _RequestStep:
    """One request's share of one engine step."""

    step: StepFiles
    index: int
    """The request's index in `step.spans`."""
    number: int
    """The step's number among this request's steps, or `FROM_PREFIX_CACHE`."""
    end: int
    """Rows from this position on are not used."""
    time: tuple[int, int]
    """The step's number among all steps, and `index`."""
    path: list[int] | None = None
    """In a verify step, the rows of the request that it went on from."""

    @cached_property
    def span(self) -> Span:
        """The request's span, without its rejected drafts."""
        span = self.step.spans[self.index]
        return span if self.path is None else replace(span, ids=[span.ids[row] for row in self.path])

    def placed(self, slots: list[int]) -> list[int]:
        """Return the position of each row, given the one that it would have if the step's rows were one sequence."""
        if self.path is None:
            return slots
        start = self.span.start
        kept = {start + row: start + depth for depth, row in enumerate(self.path)}
        return [slot if slot < start else kept.get(slot, _EVERY_POSITION.stop) for slot in slots]


class CapturedInput:
    """One input's captured tensors. A list that a method returns has one entry for each rank that has the tensor.

    If the engine took the input's first tokens from its prefix cache, it computed no rows for them. They are then read
    from an earlier input that has the same prefix.
    """

    def __init__(self, steps: CapturedSteps, planned: PlannedInput, others: list[PlannedInput]) -> None:
        self._keys, self._steps = steps.keys, steps
        self._layouts: dict[tuple[tuple[int, int, int], ...], tuple[torch.Tensor, torch.Tensor]] = {}
        ran = {number: mine for number, rank in sorted(steps.ranks.items()) if (mine := _own_steps(rank, planned))}
        self.ranks = [*ran] if steps.ranks.keys() - {0} else []
        """The ranks that ran the input, which are those of one replica. Empty if only rank 0 ran anything."""
        ranks, own = [steps.ranks[number] for number in ran], [*ran.values()]
        pieces = max(own, key=len, default=[])
        self._own = pieces
        prompts = {other.name: len(other.ids) for other in others}
        self.steps = [_taken(piece, prompts) for piece in pieces]
        self.skipped = min((piece.span.start for piece in pieces), default=0)
        """The number of positions that the engine took from its prefix cache."""
        self.fed = planned.all_ids[: self.skipped]
        """The ids that the model was fed. Skipped positions have the planned ids."""
        for piece in pieces:
            self.fed += planned.all_ids[len(self.fed) : piece.span.start]
            self.fed[piece.span.start :] = piece.span.ids
        sources = _sources(ranks[own.index(pieces)], planned, others, self.skipped) if self.skipped else []
        self.wrong_hit = bool(self.skipped and not sources)
        """Whether no earlier input has the tokens and images that the engine took from its prefix cache."""
        self._pieces = [_history(rank, planned, others) for rank in ranks]
        self._with_media = {other.name for other in (planned, *others) if other.media}
        same_media = [other for other in others if planned.media and other.media == planned.media]
        self._tower_steps = [
            [mine, *(_own_steps(rank, other) for other in same_media)] for rank, mine in zip(ranks, own, strict=True)
        ]
        """For each rank, the input's own steps, and those of inputs that may have filled the encoder cache for it."""

    def verify_steps(self) -> Iterator[tuple[int, int, Span, list[int]]]:
        """Yield each verify step's number for this input and among all steps, its whole span and its accepted rows."""
        for piece in self._own:
            if piece.path is not None:
                yield piece.number, piece.time[0], piece.step.spans[piece.index], piece.path

    @property
    def split_experts(self) -> bool:
        return self._steps.split_experts

    def rows(self, key: str, within: range = _EVERY_POSITION) -> list[Rows[torch.Tensor]]:
        """Return the result of `stored`, read into memory."""
        return [rows.read() for rows in self.stored(key, within)]

    def stored(self, key: str, within: range = _EVERY_POSITION) -> list[Rows[Lazy]]:
        """Return a tensor's rows for the positions in `within`, without reading their values.

        In each step the tensor has one row per token, or only the rows that its ``KEY|rows`` tensor lists.
        """
        if key not in self._keys:
            return []
        listing = keys.rows(key)

        def find(piece: _RequestStep) -> tuple[Extent, list[_RowRun]] | None:
            values, span = piece.step.tensors.get(key), piece.span
            if values is None:
                return None
            shift = span.row - span.start
            wanted = range(max(span.start, within.start), min(span.start + len(span.ids), piece.end, within.stop))
            if (rows := piece.step.tensors.get(listing)) is not None:
                return values, _row_runs(piece.placed([row - shift for row in joined([rows])[:].tolist()]), wanted)
            if piece.path is not None and piece.path[-1] >= len(piece.path):  # the accepted rows are not consecutive
                return values, _row_runs(piece.placed([row - shift for row in range(values.shape[0])]), wanted)
            count = min(wanted.stop, values.shape[0] - shift) - wanted.start
            return values, [(wanted.start + shift, wanted.start, count)] if count > 0 else []

        return self._joined(find)

    def slots(self, point: str, side: str, call: int, within: range = _EVERY_POSITION) -> dict[str, list[Rows[Lazy]]]:
        """Return the stored rows of each slot that the engine recorded for one side of one call of a point."""
        return {slot: ranks for slot in SLOTS[side] if (ranks := self.stored(keys.join(point, slot, call), within))}

    def cache(self, layer: int, kind: str) -> list[Rows[torch.Tensor]]:
        """Return the cache rows or states that were read during this request's steps."""

        def find(piece: _RequestStep) -> tuple[Extent, list[_RowRun]] | None:
            key = keys.join(keys.CACHE, piece.index, layer, kind)
            values, positions = piece.step.tensors.get(key), piece.step.tensors.get(keys.join(key, "positions"))
            if values is None or positions is None or piece.number == FROM_PREFIX_CACHE:
                return None
            held = piece.placed(joined([positions])[:].tolist())
            end = _EVERY_POSITION.stop if kind in CROSS_KINDS else piece.end
            return values, _row_runs(held, range(-_EVERY_POSITION.stop, end))

        return [rows.read() for rows in self._joined(find)]

    def tower(self, key: str) -> list[Lazy]:
        """Return a tower tensor from all calls of its module, flattened and concatenated."""
        found = []
        first = keys.join(key, 0)
        for options in self._tower_steps:
            pieces, calls = next((ps for ps in options if any(first in p.step.tensors for p in ps)), []), []
            for piece in pieces:
                flat: list[Extent] = []
                while (values := piece.step.tensors.get(keys.join(key, len(flat)))) is not None:
                    flat.append(values._replace(shape=(math.prod(values.shape),)))
                calls += self._own_share(piece, flat)
            found += [joined(calls)] if calls else []
        return found

    def _own_share(self, piece: _RequestStep, flat: list[Extent]) -> list[Extent]:
        """Return a request's part of a step's tower tensor.

        Only a speech recogniser's clips share a step. They are padded to one length, and encoded in the batch's order.
        """
        spans = piece.step.spans
        encoded = [index for index, span in enumerate(spans) if span.input in self._with_media and not span.start]
        if sum(span.input in self._with_media for span in spans) == 1:
            return flat
        total = sum(extent.shape[0] for extent in flat)
        if piece.index not in encoded or total % len(encoded):
            return []
        size, own = total // len(encoded), []
        start = encoded.index(piece.index) * size
        for extent in flat:
            if (first := max(start, 0)) < (stop := min(start + size, extent.shape[0])):
                own.append(extent.cut(first, stop))
            start -= extent.shape[0]
        return own

    def _joined(self, find: Callable[[_RequestStep], tuple[Extent, list[_RowRun]] | None]) -> list[Rows[Lazy]]:
        """Concatenate the rows that `find` selects in each step, skipping steps whose row shape is not the first's."""
        found = []
        for pieces in self._pieces:
            parts = [(*part, piece.number) for piece in pieces if (part := find(piece)) is not None]
            extents, layout = [], []
            for values, row_runs, step in parts:
                for row, position, count in row_runs if values.shape[1:] == parts[0][0].shape[1:] else ():
                    extents.append(values.cut(row, row + count))
                    layout.append((position, count, step))
            if extents:
                found.append(Rows(joined(extents), *self._positions_and_steps(tuple(layout))))
        return found

    def _positions_and_steps(self, layout: tuple[tuple[int, int, int], ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """Expand (first position, count, step) runs to one entry per row. Cached, since most tensors share a layout."""
        if layout not in self._layouts:
            positions = [position for first, count, _ in layout for position in range(first, first + count)]
            steps = [step for _, count, step in layout for _ in range(count)]
            self._layouts[layout] = torch.tensor(positions), torch.tensor(steps)
        return self._layouts[layout]


def slot_values(slots: Mapping[str, list[Rows]]) -> tuple[Rows, dict[str, list[Table]]]:
    """Return the first slot's rows on its first rank, and each slot's values on the ranks with that many rows."""
    layout = next(iter(slots.values()))[0]
    count = len(layout.values)
    return layout, {slot: [rows.values for rows in ranks if len(rows.values) == count] for slot, ranks in slots.items()}


def _row_runs(positions: list[int], wanted: range) -> list[_RowRun]:
    """Return the runs of rows at consecutive positions in `wanted`, given the position of each row."""
    found, row = [], 0
    for start, stop in runs(positions):
        first, last = max(start, wanted.start), min(stop, wanted.stop)
        found += [(row + first - start, first, last - first)] if first < last else []
        row += stop - start
    return found


def _own_steps(steps: dict[int, StepFiles], planned: PlannedInput) -> list[_RequestStep]:
    """Return one rank's steps that start within the input's planned ids, in order."""
    end = len(planned.all_ids)
    found = [
        (step, index, time)
        for time, step in sorted(steps.items())
        for index, span in enumerate(step.spans)
        if span.input == planned.name and span.start < end
    ]
    spans = [step.spans[index] for step, index, _ in found]
    return [
        _RequestStep(step, index, number, end, (time, index), _accepted(planned, *spans[number : number + 2]))
        for number, (step, index, time) in enumerate(found)
    ]


def _accepted(planned: PlannedInput, span: Span, following: Span | None = None) -> list[int] | None:
    """Return the rows of a verify step that the request went on from, or None for another kind of step.

    They are the drafts that equal the forced tokens, unless the next step shows that the engine kept fewer or more.
    """
    if (parents := span.parents) is None:
        return None
    path = matching_path(parents, span.ids, planned.all_ids[span.start + 1 :])
    kept = following.start - span.start if following and following.start > span.start else len(path)
    while len(path) < kept and path[-1] in parents:
        path.append(parents.index(path[-1]))
    return path[:kept]


def _history(steps: dict[int, StepFiles], planned: PlannedInput, others: list[PlannedInput]) -> list[_RequestStep]:
    """Return the steps that hold the input's rows, each position once: those of a cached prefix, then its own."""
    pieces: list[_RequestStep] = []
    for piece in _own_steps(steps, planned):
        pieces = [*_before(piece.span.start, pieces), piece]
    skipped = pieces[0].span.start if pieces else 0
    for source in _sources(steps, planned, others, skipped)[:1] if skipped else ():
        cached = _before(skipped, _history(steps, source, others))
        pieces = [*(replace(piece, number=FROM_PREFIX_CACHE) for piece in cached), *pieces]
    return pieces


def _before(end: int, pieces: list[_RequestStep]) -> list[_RequestStep]:
    if pieces and pieces[-1].span.start + len(pieces[-1].span.ids) <= end:
        return pieces
    kept = [piece for piece in pieces if piece.span.start < end]
    return [replace(p, end=min(p.end, end)) if p.span.start + len(p.span.ids) > end else p for p in kept]


def _sources(
    steps: dict[int, StepFiles], planned: PlannedInput, others: list[PlannedInput], length: int
) -> list[PlannedInput]:
    """Return the earlier inputs with the same first `length` tokens and images. The one that it repeats comes first."""
    sent = _own_steps(steps, planned)[0].time
    before_images = planned.image_span is not None and length <= planned.image_span[0]
    alike = [
        other
        for other in others
        if other.all_ids[:length] == planned.all_ids[:length] and (other.media == planned.media or before_images)
    ]
    alike = [other for other in alike if other.adapter == planned.adapter]
    earlier = [other for other in alike if any(piece.time < sent for piece in _own_steps(steps, other)[:1])]
    return sorted(earlier, key=lambda other: other.name != planned.repeats)


def _taken(piece: _RequestStep, prompts: Mapping[str, int]) -> StepTaken:
    spans = piece.step.spans
    return StepTaken(
        start=piece.span.start,
        batched=len(spans) > 1,
        used_slot=piece.span.used_slot,
        tokens=len(piece.span.ids),
        rows=sum(len(span.ids) for span in spans),
        requests=len(spans),
        drafts=len(deepest_path(piece.span.parents)) - 1 if piece.span.parents else 0,
        decoding=sum(span.start >= prompts.get(span.input, 0) for span in spans),
    )
