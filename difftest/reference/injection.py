"""Run the reference with the engine's value put in at every point, so that each module is judged on its own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from difftest.observe.calls import activations_in, is_activation, returned_values
from difftest.reference import conventions
from difftest.reference.captured import CapturedInput, Rows, slot_values
from difftest.reference.tables import Lazy, picked
from difftest.trace import keys
from difftest.trace.plan import Point

PointSide = Literal["in", "out"]


@dataclass(frozen=True)
class Visit:
    """One side of one call of a point, with the rows that the engine has for it."""

    point: Point
    side: PointSide
    call: int
    order: int
    reference: torch.Tensor
    """Overwritten once the visit is over."""
    engine: Rows[torch.Tensor]
    dtype: torch.dtype
    rank: int | None


class Injection:
    """One input. The readings chosen in its first pass hold for the later ones."""

    def __init__(self, points: list[Point], captured: CapturedInput, released: Collection[str]) -> None:
        """A ``point|side`` in `released` is compared, but the reference keeps its own value there."""
        self.silent: dict[str, str] = {}
        """Point -> what the engine did not show of it."""
        self.misshapen: dict[tuple[str, PointSide], tuple[str, str]] = {}
        """-> the engine's shape and the reference's."""
        self.order: dict[str, int] = {}
        self._points, self._captured, self._released = points, captured, released
        self._scale: float | None = None
        self._chosen: dict[tuple[str, str, int], str] = {}

    def find_stream_scale(self, blocks: dict[str, Lazy]) -> float | None:
        """An engine may keep its whole residual stream scaled, against overflow, since every norm undoes that.

        `blocks`: the outputs of the reference running alone. No single fault scales the last one and nothing else.
        """
        for name, ours in [*blocks.items()][-1:]:
            if slots := self._captured.slots(name, "out", 0, range(len(ours))):
                layout, values = slot_values(slots)
                self._scale = conventions.stream_scale(conventions.readings(values), picked(ours, layout.positions))
        return self._scale

    @contextmanager
    def into(
        self,
        model: Any,
        positions: range,
        visited: Callable[[Visit], None] = lambda visit: None,
    ) -> Iterator[None]:
        """For one forward pass of `model` over `positions`."""
        self._positions, self._visited = positions, visited
        self._calls: Counter[tuple[str, str]] = Counter()
        self._tower_used: Counter[tuple[str, str]] = Counter()

        def before(point: Point, module: Any, args: Any, kwargs: Any) -> None:
            if (point.kind == "part" or point.layer == 0) and (given := activations_in(args, kwargs)):
                self._visit(point, "in", given[0])

        def after(point: Point, module: Any, args: Any, output: Any) -> None:
            if is_activation(first := next(iter(returned_values(output)), None)):
                self._visit(point, "out", first)

        with ExitStack() as stack, torch.no_grad():
            for point in self._points:
                module = model.get_submodule(point.name)
                stack.enter_context(module.register_forward_pre_hook(partial(before, point), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(after, point)))
            yield

    def _visit(self, point: Point, side: PointSide, tensor: torch.Tensor) -> None:
        call = self._calls[point.name, side]
        self._calls[point.name, side] += 1
        order = self.order.setdefault(keys.join(point.name, side), len(self.order))
        count = tensor.numel() // tensor.shape[-1] if point.tower else len(self._positions)
        if not count or tensor.numel() % count:
            return
        whole = tensor.reshape(count, -1).cpu()
        slots = self._tower_slots(point, side, whole) if point.tower else self._text_slots(point, side, call)
        if not slots:
            if (point.name, side) not in self.misshapen:
                self.silent.setdefault(point.name, f"its {side}put")
            return
        layout, values = slot_values(slots)
        if len(layout.positions) < count:
            self.silent.setdefault(point.name, "some steps")
        rows = layout.positions - (layout.positions[0] if point.tower else self._positions.start)
        reference = whole if len(rows) == count else whole[rows]

        candidates = list(conventions.readings(values))
        # The embeddings are not yet scaled, and the final norm's output no longer is.
        unscaled = (point.kind, side) == ("block", "in") or (point.kind, point.block, side) == ("part", None, "out")
        if self._scale and not point.tower and not unscaled:
            candidates += [candidate.divided_by(self._scale) for candidate in candidates]
        if side == "out" and conventions.are_probabilities(reference):
            candidates += [candidate.as_probabilities() for candidate in candidates]
        chosen = self._chosen.get((point.name, side, call))
        reading = conventions.best([c for c in candidates if c.name == chosen] or candidates, reference)
        if reading is None:
            self.misshapen[point.name, side] = str([*layout.values.shape]), str([*reference.shape])
            return
        self._chosen.setdefault((point.name, side, call), reading.name)
        engine, rank = reading.worst(reference)
        found = Rows(engine, layout.positions, layout.steps)
        self._visited(Visit(point, side, call, order, reference, found, layout.values.dtype, rank))
        if keys.join(point.name, side) not in self._released and 0 not in tensor.stride()[-1:]:
            # A NaN is named where it starts, and kept out of the reference. One sum rules it out, as a rule.
            if not torch.equal(rows, torch.arange(count)) or not math.isfinite(engine.sum()):
                finite = engine.isfinite().all(1)
                engine = whole.index_put((rows[finite],), engine[finite].to(whole.dtype))
            # In place, since a block keeps the same tensor as its residual.
            tensor.copy_(engine.reshape(tensor.shape))

    def _text_slots(self, point: Point, side: PointSide, call: int) -> dict[str, list[Rows]]:
        slots = self._captured.slots(point.name, side, call, self._positions)
        return {slot: [rows.read() for rows in ranks] for slot, ranks in slots.items()}

    def _tower_slots(self, point: Point, side: PointSide, reference: torch.Tensor) -> dict[str, list[Rows]]:
        """One side may take the images together and the other one by one, so rows are dealt out in order."""
        start = self._tower_used[point.name, side]
        self._tower_used[point.name, side] = stop = start + reference.numel()
        positions = start // reference.shape[1] + torch.arange(len(reference))
        slots = {}
        for slot in conventions.SLOTS[side]:
            ranks = self._captured.tower(keys.join(point.name, slot))
            if ranks and all(len(flat) >= stop and not len(flat) % reference.shape[1] for flat in ranks):
                pieces = [flat[start:stop].view(reference.shape) for flat in ranks]
                slots[slot] = [Rows(piece, positions, torch.zeros_like(positions)) for piece in pieces]
            elif ranks:
                self.misshapen[point.name, side] = f"{len(ranks[0])} values", str([*reference.shape])
        return slots

    def leftovers(self) -> dict[tuple[str, PointSide], tuple[str, str]]:
        """After a pass: the tower's tensors of which the engine has more than the reference used, such as padding."""
        found = {}
        sides: tuple[PointSide, ...] = ("in", "out")
        for point in self._points:
            for side in sides:
                used = self._tower_used[point.name, side]
                if used and (ranks := self._captured.tower(keys.join(point.name, side))) and len(ranks[0]) > used:
                    found[point.name, side] = f"{len(ranks[0])} values", f"{used} values"
        return found
