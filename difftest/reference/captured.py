"""Put an engine's step files back together, as one input's rows in the order of their positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from difftest.reference.conventions import SLOTS
from difftest.reference.disk import Extent, joined
from difftest.reference.step_files import CapturedSteps, StepFiles
from difftest.reference.tables import Lazy, Table, picked
from difftest.trace import keys
from difftest.trace.plan import PlannedInput
from difftest.trace.ranges import runs
from difftest.trace.replay import StepTaken

FROM_PREFIX_CACHE = -1
"""The step of a row that another request computed, and that this one found in the prefix cache."""


_EVERY_POSITION = range(1 << 62)

_Stretch = tuple[int, int, int]
"""Consecutive rows of a step's tensor: the first of them, its position, and how many."""

Values = TypeVar("Values", bound=Table, covariant=True)


@dataclass(frozen=True)
class Rows(Generic[Values]):
    """Parallel along the first axis."""

    values: Values
    positions: torch.Tensor
    steps: torch.Tensor

    def where(self, keep: torch.Tensor) -> Rows[Values]:
        if bool(keep.all()):
            return self
        values: Any = picked(self.values, keep.nonzero()[:, 0]) if isinstance(self.values, Lazy) else self.values[keep]
        return Rows(values, self.positions[keep], self.steps[keep])

    def computed(self, length: int) -> Rows[Values]:
        return self.where((self.positions < length) & (self.steps != FROM_PREFIX_CACHE))

    def read(self) -> Rows[torch.Tensor]:
        return Rows(self.values[:], self.positions, self.steps)


@dataclass(frozen=True)
class _Piece:
    step: StepFiles
    index: int
    number: int
    end: int
    """Rows from this position on are not used."""


class CapturedInput:
    """Every method gives one entry for each rank that has the tensor."""

    def __init__(self, steps: CapturedSteps, planned: PlannedInput, others: list[PlannedInput]) -> None:
        self._keys = steps.keys
        self._layouts: dict[tuple[tuple[int, int, int], ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._pieces = [_pieces(rank, planned.name, len(planned.all_ids)) for _, rank in sorted(steps.ranks.items())]
        pieces = max(self._pieces, key=len, default=[])
        spans = [piece.step.spans[piece.index] for piece in pieces]
        self.steps = [
            StepTaken(start=span.start, batched=len(piece.step.spans) > 1, used_slot=span.used_slot)
            for piece, span in zip(pieces, spans, strict=True)
        ]
        self.skipped = spans[0].start if spans else 0
        """How many positions the engine took from its prefix cache."""
        self.fed = planned.all_ids[: self.skipped]
        for span in spans:
            self.fed[span.start :] = span.ids
        self.prefix_source: str | None = None
        for other in sorted(others, key=lambda other: other.name != planned.repeats) if self.skipped else ():
            if other.all_ids[: self.skipped] == self.fed[: self.skipped] and other.media == planned.media:
                lent = [_pieces(rank, other.name, self.skipped) for _, rank in sorted(steps.ranks.items())]
                if lent[0] and lent[0][0].step.spans[lent[0][0].index].start == 0:
                    borrowed = [[_Piece(p.step, p.index, FROM_PREFIX_CACHE, p.end) for p in rank] for rank in lent]
                    self._pieces = [early + own for early, own in zip(borrowed, self._pieces, strict=True)]
                    self.prefix_source = other.name
                    break

    def rows(self, key: str, within: range = _EVERY_POSITION) -> list[Rows[torch.Tensor]]:
        return [rows.read() for rows in self.stored(key, within)]

    def stored(self, key: str, within: range = _EVERY_POSITION) -> list[Rows[Lazy]]:
        """A tensor with a row for each of a step's tokens, or for those that its ``|rows`` lists."""
        if key not in self._keys:
            return []
        listing = keys.rows(key)

        def find(piece: _Piece) -> tuple[Extent, list[_Stretch]] | None:
            values, span = piece.step.tensors.get(key), piece.step.spans[piece.index]
            if values is None:
                return None
            shift = span.row - span.start
            wanted = range(max(span.start, within.start), min(span.start + len(span.ids), piece.end, within.stop))
            if (rows := piece.step.tensors.get(listing)) is not None:
                return values, _stretches([row - shift for row in joined([rows])[:].tolist()], wanted)
            count = min(wanted.stop, values.shape[0] - shift) - wanted.start
            return values, [(wanted.start + shift, wanted.start, count)] if count > 0 else []

        return self._joined(find)

    def slots(self, point: str, side: str, call: int, within: range = _EVERY_POSITION) -> dict[str, list[Rows[Lazy]]]:
        return {slot: ranks for slot in SLOTS[side] if (ranks := self.stored(keys.join(point, slot, call), within))}

    def cache(self, layer: int, kind: str) -> list[Rows[torch.Tensor]]:
        def find(piece: _Piece) -> tuple[Extent, list[_Stretch]] | None:
            key = keys.join(keys.CACHE, piece.index, layer, kind)
            values, positions = piece.step.tensors.get(key), piece.step.tensors.get(keys.join(key, "positions"))
            if values is None or positions is None or piece.number == FROM_PREFIX_CACHE:
                return None
            return values, _stretches(joined([positions])[:].tolist(), range(-_EVERY_POSITION.stop, piece.end))

        return [rows.read() for rows in self._joined(find)]

    def tower(self, key: str) -> list[Lazy]:
        """All calls of a tower's module, flattened and joined."""
        found = []
        for pieces in self._pieces:
            calls = []
            for piece in pieces:
                call = 0
                while (values := piece.step.tensors.get(keys.join(key, call))) is not None:
                    calls.append(values._replace(shape=(math.prod(values.shape),)))
                    call += 1
            found += [joined(calls)] if calls else []
        return found

    def _joined(self, find: Callable[[_Piece], tuple[Extent, list[_Stretch]] | None]) -> list[Rows[Lazy]]:
        found = []
        for pieces in self._pieces:
            parts = [(*part, piece.number) for piece in pieces if (part := find(piece)) is not None]
            extents, layout = [], []
            for values, stretches, step in parts:
                for row, position, count in stretches if values.shape[1:] == parts[0][0].shape[1:] else ():
                    extents.append(values.cut(row, row + count))
                    layout.append((position, count, step))
            if extents:
                found.append(Rows(joined(extents), *self._positions_and_steps(tuple(layout))))
        return found

    def _positions_and_steps(self, layout: tuple[tuple[int, int, int], ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """Nearly all of an input's tensors have the same."""
        if layout not in self._layouts:
            positions = [position for first, count, _ in layout for position in range(first, first + count)]
            steps = [step for _, count, step in layout for _ in range(count)]
            self._layouts[layout] = torch.tensor(positions), torch.tensor(steps)
        return self._layouts[layout]


def slot_values(slots: Mapping[str, list[Rows]]) -> tuple[Rows, dict[str, list[Table]]]:
    layout = next(iter(slots.values()))[0]
    count = len(layout.values)
    return layout, {slot: [rows.values for rows in ranks if len(rows.values) == count] for slot, ranks in slots.items()}


def _stretches(positions: list[int], wanted: range) -> list[_Stretch]:
    """`positions`: that of each row."""
    found, row = [], 0
    for start, stop in runs(positions):
        first, last = max(start, wanted.start), min(stop, wanted.stop)
        found += [(row + first - start, first, last - first)] if first < last else []
        row += stop - start
    return found


def _pieces(steps: dict[int, StepFiles], name: str, end: int) -> list[_Piece]:
    found = [
        (step, index)
        for _, step in sorted(steps.items())
        for index, span in enumerate(step.spans)
        if span.input == name and span.start < end
    ]
    return [_Piece(step, index, number, end) for number, (step, index) in enumerate(found)]
