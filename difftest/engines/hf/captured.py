"""Put an engine's step files back together, as one input's rows in the order of their positions."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from difftest.errors import CouldNotTest
from difftest.findings import Gap
from difftest.trace import records
from difftest.trace.capture import Capture, Span, StepPart
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import StepTaken

BORROWED = -1
"""The step of a row that another request computed, and that this one found in the prefix cache."""


@dataclass
class _StepFiles:
    spans: list[Span] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)

    def get(self, key: str) -> torch.Tensor | None:
        key = self.aliases.get(key, key)
        return self.files[key].get_tensor(key) if key in self.files else None


@dataclass(frozen=True)
class Rows:
    """Parallel along the first axis."""

    values: torch.Tensor
    positions: torch.Tensor
    steps: torch.Tensor

    def where(self, keep: torch.Tensor) -> Rows:
        return self if bool(keep.all()) else Rows(self.values[keep], self.positions[keep], self.steps[keep])


class CapturedSteps:
    def __init__(self, capture: Capture) -> None:
        self.gaps: list[Gap] = []
        self.ranks: dict[int, dict[int, _StepFiles]] = defaultdict(lambda: defaultdict(_StepFiles))
        for path in capture.step_files():
            self._add(path)

    def _add(self, path: Path) -> None:
        rank, number, _ = (int(piece) for piece in path.stem.split("-"))
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise CouldNotTest(f"{path} is damaged ({error}). Run the case again.") from error
        part, step = records.loads(file.metadata()["step"], StepPart, path), self.ranks[rank][number]
        step.spans = step.spans or part.spans
        step.files |= dict.fromkeys(file.keys(), file)
        step.aliases |= part.aliases
        self.gaps += [gap for gap in part.gaps if gap not in self.gaps]


@dataclass(frozen=True)
class _Piece:
    step: _StepFiles
    index: int
    number: int
    end: int
    """Rows from this position on are not used."""


class CapturedInput:
    """Every method gives one entry for each rank that has the tensor."""

    def __init__(self, steps: CapturedSteps, planned: PlannedInput, others: list[PlannedInput]) -> None:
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
        self.lender: str | None = None
        for other in sorted(others, key=lambda other: other.name != planned.repeats) if self.skipped else ():
            if other.all_ids[: self.skipped] == self.fed[: self.skipped] and other.images == planned.images:
                lent = [_pieces(rank, other.name, self.skipped) for _, rank in sorted(steps.ranks.items())]
                if lent[0] and lent[0][0].step.spans[lent[0][0].index].start == 0:
                    borrowed = [[_Piece(p.step, p.index, BORROWED, p.end) for p in rank] for rank in lent]
                    self._pieces = [early + own for early, own in zip(borrowed, self._pieces, strict=True)]
                    self.lender = other.name
                    break

    def rows(self, key: str) -> list[Rows]:
        """A tensor with a row for each of a step's tokens, or for those that its ``|rows`` lists."""

        def cut(piece: _Piece) -> Rows | None:
            values, span = piece.step.get(key), piece.step.spans[piece.index]
            if values is None:
                return None
            stop = span.row + min(len(span.ids), piece.end - span.start)
            rows = piece.step.get(f"{key}|rows")
            if rows is None:
                rows, values = torch.arange(span.row, stop), values[span.row : stop]
            else:
                mine = (rows >= span.row) & (rows < stop)
                rows, values = rows[mine], values[mine]
            return Rows(values, rows - span.row + span.start, torch.full_like(rows, piece.number))

        return self._joined(cut)

    def cache(self, layer: int, kind: str) -> list[Rows]:
        def cut(piece: _Piece) -> Rows | None:
            key = f"cache|{piece.index}|{layer}|{kind}"
            values, positions = piece.step.get(key), piece.step.get(f"{key}|positions")
            if values is None or positions is None or piece.number == BORROWED:
                return None
            return Rows(values, positions, torch.full_like(positions, piece.number)).where(positions < piece.end)

        return self._joined(cut)

    def tower(self, key: str) -> list[torch.Tensor]:
        """All calls of a tower's module, flattened and joined."""
        found = []
        for pieces in self._pieces:
            calls = []
            for piece in pieces:
                call = 0
                while (values := piece.step.get(f"{key}|{call}")) is not None:
                    calls.append(values.flatten())
                    call += 1
            found += [torch.cat(calls)] if calls else []
        return found

    def _joined(self, cut: Any) -> list[Rows]:
        found = []
        for pieces in self._pieces:
            parts = [rows for piece in pieces if (rows := cut(piece)) is not None]
            parts = [rows for rows in parts if rows.values.shape[1:] == parts[0].values.shape[1:]]
            if any(len(rows.values) for rows in parts):
                found.append(
                    Rows(*(torch.cat([getattr(rows, name) for rows in parts]) for name in Rows.__annotations__))
                )
        return found


def _pieces(steps: dict[int, _StepFiles], name: str, end: int) -> list[_Piece]:
    found = [
        (step, index)
        for _, step in sorted(steps.items())
        for index, span in enumerate(step.spans)
        if span.input == name and span.start < end
    ]
    return [_Piece(step, index, number, end) for number, (step, index) in enumerate(found)]
