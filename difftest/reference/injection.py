"""Inject the engine's values into a forward pass of the reference, so that each module is judged in isolation.

Hooks run before and after every point. Each hook finds the engine's tensor for that place, reports it together with the
reference's tensor, and then overwrites the reference's tensor with it. The next module therefore runs on the input that
it had in the engine. Any error in its output arose in that module, and errors do not accumulate.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch

from difftest.observe.calls import activations_in, is_activation, returned_values
from difftest.reference import conventions, patch_order
from difftest.reference.captured import CapturedInput, Rows, slot_values
from difftest.reference.tables import Lazy, picked
from difftest.trace import keys
from difftest.trace.plan import Point

PointSide = Literal["in", "out"]
_NARROWEST_ROW = 8


@dataclass(frozen=True)
class Visit:
    """The input or output of one call of a point, in the reference and in the engine."""

    point: Point
    side: PointSide
    call: int
    order: int
    """The index of this point and side in the order in which the reference first reached them."""
    reference: torch.Tensor
    """[rows, width], for the rows that the engine has. It may be overwritten once the callback returns."""
    engine: Rows[torch.Tensor]
    dtype: torch.dtype
    """The dtype in which the engine held the value."""
    rank: int | None
    """The rank that is furthest off, if the ranks should agree and do not."""


def _tower_rows(tensor: torch.Tensor) -> int:
    """Return the number of rows of a tower's tensor. A row is its last axis, with those before it if that is short.

    A convolution's output may end in axes of size 1, and the relative error of a single number has no bound.
    """
    axis = tensor.ndim - 1
    while axis > 1 and math.prod(tensor.shape[axis:]) < _NARROWEST_ROW:
        axis -= 1
    return math.prod(tensor.shape[:axis])


class Injection:
    """The injection of one input's captured values. The first pass chooses conventions, and later passes reuse them."""

    def __init__(self, points: list[Point], captured: CapturedInput, released: Collection[str]) -> None:
        """Set up the injection. A ``point|side`` in `released` is still compared, but is not overwritten."""
        self.silent: dict[str, str] = {}
        """Point -> what the capture lacks for it: its input, its output or some steps."""
        self.shape_mismatches: dict[tuple[str, PointSide], tuple[str, str]] = {}
        """(point, side) -> the engine's shape and the reference's."""
        self.order: dict[str, int] = {}
        """``point|side`` -> its `Visit.order`."""
        self.patch_rows: torch.Tensor | None = None
        """The engine's row for each of the reference's, if its vision tower holds the patches in another order."""
        self._points, self._captured, self._released = points, captured, released
        self._scale: float | None = None
        self._order_can_differ = False
        self._chosen: dict[tuple[str, str, int], str] = {}

    def find_stream_scale(self, blocks: dict[str, Lazy]) -> float | None:
        """Detect and return a constant factor on the engine's residual stream. Later passes try dividing by it.

        An engine may scale the entire stream to avoid overflow, since every norm undoes the scale. `blocks` holds the
        block outputs of the reference without injection. Only the last block is tested, because no single fault scales
        its output and changes nothing else.
        """
        for name, ours in [*blocks.items()][-1:]:
            if slots := self._captured.slots(name, "out", 0, range(len(ours))):
                layout, values = slot_values(slots)
                self._scale = conventions.stream_scale(conventions.candidates(values), picked(ours, layout.positions))
        return self._scale

    @contextmanager
    def into(
        self,
        model: Any,
        positions: range,
        visited: Callable[[Visit], None] = lambda visit: None,
    ) -> Iterator[None]:
        """Install the hooks for one forward pass of `model` over `positions`. They call `visited` at each point."""
        self._model, self._positions, self._visited = model, positions, visited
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
        """Report the reference's `tensor` beside the engine's value, then overwrite it with that value."""
        call = self._calls[point.name, side]
        self._calls[point.name, side] += 1
        order = self.order.setdefault(keys.join(point.name, side), len(self.order))
        count = _tower_rows(tensor) if point.tower else len(self._positions)
        if not count or tensor.numel() % count:
            return
        full = tensor.reshape(count, -1).cpu()
        slots = self._tower_slots(point, side, full) if point.tower else self._text_slots(point, side, call)
        if not slots:
            if (point.name, side) not in self.shape_mismatches:
                self.silent.setdefault(point.name, f"its {side}put")
            return
        layout, values = slot_values(slots)
        if len(layout.positions) < count:
            self.silent.setdefault(point.name, "some steps")
        rows = layout.positions - (layout.positions[0] if point.tower else self._positions.start)
        reference = full if len(rows) == count else full[rows]

        candidates = list(conventions.candidates(values))
        if point.tower and (patches := self._patch_rows(point, order, tensor, layout.values, reference)) is not None:
            candidates = [patch_order.closer(candidate, patches, reference) for candidate in candidates]
        # The embeddings are not yet scaled, and the final norm's output no longer is.
        unscaled = (point.kind, side) == ("block", "in") or (point.kind, point.block, side) == ("part", None, "out")
        if self._scale and not point.tower and not unscaled:
            candidates += [candidate.divided_by(self._scale) for candidate in candidates]
        if side == "out" and conventions.are_probabilities(reference):
            candidates += [candidate.as_probabilities() for candidate in candidates]
        chosen = self._chosen.get((point.name, side, call))
        candidates = [candidate for candidate in candidates if candidate.name == chosen] or candidates
        convention = conventions.best(candidates, reference, self._captured.split_experts)
        if convention is None:
            self.shape_mismatches[point.name, side] = str([*layout.values.shape]), str([*reference.shape])
            return
        self._chosen.setdefault((point.name, side, call), convention.name)
        engine, rank = convention.worst(reference)
        found = Rows(engine, layout.positions, layout.steps)
        self._visited(Visit(point, side, call, order, reference, found, layout.values.dtype, rank))
        if keys.join(point.name, side) not in self._released and 0 not in tensor.stride()[-1:]:
            # Rows that the engine lacks keep the reference's values. So do rows with NaN or infinity, so that a NaN is
            # reported only where it starts. In the usual case, one sum shows that every row is finite.
            if not torch.equal(rows, torch.arange(count)) or not math.isfinite(engine.sum()):
                finite = engine.isfinite().all(1)
                engine = full.index_put((rows[finite],), engine[finite].to(full.dtype))
            # The write must be in place, because a block holds the same tensor as its residual.
            tensor.copy_(engine.reshape(tensor.shape))

    def _patch_rows(
        self, point: Point, order: int, tensor: torch.Tensor, engine: torch.Tensor, reference: torch.Tensor
    ) -> torch.Tensor | None:
        """Return `patch_rows` if it fits this tensor. It is found at the first module's input, and then at its output.

        Patches of one colour are alike until their positions are added.
        """
        if order == 0:
            self._order_can_differ = patch_order.can_differ(self._model.get_submodule(point.name), tensor)
        if order <= 1 and self._order_can_differ:
            found = patch_order.matching(engine, reference)
            self.patch_rows = self.patch_rows if found is None else found
        return self.patch_rows if self.patch_rows is not None and len(self.patch_rows) == len(reference) else None

    def _text_slots(self, point: Point, side: PointSide, call: int) -> dict[str, list[Rows]]:
        slots = self._captured.slots(point.name, side, call, self._positions)
        return {slot: [rows.read() for rows in ranks] for slot, ranks in slots.items()}

    def _tower_slots(self, point: Point, side: PointSide, reference: torch.Tensor) -> dict[str, list[Rows]]:
        """Return the engine's values for the next ``reference.numel()`` elements of a vision tower tensor.

        One implementation may batch the images while the other runs them one by one, so calls cannot be paired. Instead
        the engine's calls are concatenated, and each call of the reference consumes the next rows.
        """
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
                self.shape_mismatches[point.name, side] = f"{len(ranks[0])} values", str([*reference.shape])
        return slots

    def leftovers(self) -> dict[tuple[str, PointSide], tuple[str, str]]:
        """Return the vision tower tensors of which the last pass did not consume all values, with both sizes.

        This happens when the engine pads a tensor, for example.
        """
        found = {}
        for point in self._points:
            for side in get_args(PointSide):
                used = self._tower_used[point.name, side]
                if used and (ranks := self._captured.tower(keys.join(point.name, side))) and len(ranks[0]) > used:
                    found[point.name, side] = f"{len(ranks[0])} values", f"{used} values"
        return found
