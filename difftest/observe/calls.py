"""Record the inputs and outputs of one module.

The meaning of a second tensor differs between model families, even in one engine: it can be a residual still to be
added, one already added, or a stale one. So each tensor is stored under a slot without being interpreted, and the
replay picks the convention that fits.

    in            the first activation among the arguments
    in.added      what a fused add-norm returns as the residual
    out           the first activation returned, or the argument that the module filled
    out.residual  a second one that a block returns
    out.stream    the residual stream, if the engine keeps it outside the block's return value
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeGuard

import torch

from difftest.findings import Stage
from difftest.observe.crash import crash_context
from difftest.observe.steps import Step, snapshot
from difftest.observe.wrapping import wrap
from difftest.trace import keys
from difftest.trace.plan import Point

StreamReader = Callable[[Any, Iterable[Any]], torch.Tensor | None]
OtherForwards = Mapping[str, Callable[[Any], Any]]
"""A method that a model may call instead of `forward` -> a function from its result to what `forward` would return."""

MAX_TOWER_PART = 1 << 21
"""The most elements in a tower part's input that is recorded.

A tiled image passes gigabytes through the parts of a vision tower. The tower's blocks are always recorded.
"""


def is_activation(value: Any) -> TypeGuard[torch.Tensor]:
    # A one-byte dtype is quantised, and comes with a scale that must not be mistaken for a residual.
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1 and value.itemsize > 1


def activations_in(args: Iterable[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the distinct activations among a call's arguments, with `hidden_states` first."""
    values = [kwargs.get("hidden_states"), *args, *kwargs.values()]
    return list({id(value): value for value in values if is_activation(value)}.values())


def returned_values(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, tuple | list) else [result]


class Tap:
    """A recorder of one module's calls. It wraps the module's hooks too, so it sees what the caller sees."""

    def __init__(
        self, point: Point, module: torch.nn.Module, current: Callable[[], Step | None], stream: StreamReader
    ) -> None:
        self._point, self._current, self._stream = point, current, stream
        self._module, self._inside = module, False
        self.unseen_output: str | None = None
        """Why the module's output is not to be recorded, if it is not."""

    def install(self, hooks: ExitStack, others: OtherForwards) -> None:
        # Some models call `module.forward(...)` directly, which bypasses hooks.
        for method in ("_call_impl", "forward"):
            hooks.callback(wrap(self._module, method, partial(self._around, None)))
        for method in (name for name in others if callable(getattr(self._module, name, None))):
            hooks.callback(wrap(self._module, method, partial(self._around, others[method])))

    def _around(
        self, as_forward: Callable[[Any], Any] | None, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        step = self._current()
        if step is None or self._inside:
            return original(*args, **kwargs)
        given = [tensor for tensor in activations_in(args, kwargs) if self._fits(tensor, step)]
        if self._point.tower and self._point.block and given and given[0].numel() > MAX_TOWER_PART:
            step.gap(Stage.ACTIVATIONS, self._point.name, "The tower's input is large, so it is compared by block.")
            return original(*args, **kwargs)

        call = step.calls[self._point.name] = step.calls.get(self._point.name, -1) + 1
        if given and (self._point.kind == "part" or self._point.layer == 0):
            self._keep(step, call, "in", given[0])
        self._inside, outer, crash_context.module = True, crash_context.module, self._module
        try:
            result = original(*args, **kwargs)
        finally:
            self._inside, crash_context.module = False, outer
        self._keep_result(step, call, as_forward(result) if as_forward else result, given, [*args, *kwargs.values()])
        if self._point.kind == "block":
            step.flush()
        return result

    def _keep_result(self, step: Step, call: int, result: Any, given: list[torch.Tensor], arguments: list[Any]) -> None:
        if self.unseen_output and not self._point.tower:
            step.gap(Stage.ACTIVATIONS, self._point.name, self.unseen_output)
            return
        filled = [tensor for tensor in given[1:] if tensor.shape == given[0].shape][:1]
        values = filled if result is None else returned_values(result)
        first, second = (v if is_activation(v) and self._fits(v, step) else None for v in [*values, None, None][:2])
        if first is not None:
            self._keep(step, call, "out", first)
        if self._point.kind == "part":
            if second is not None and filled and second.shape == given[0].shape:
                self._keep(step, call, "in.added", second)
            return
        if first is not None and second is not None and second.shape == first.shape:
            self._keep(step, call, "out.residual", second)
        if not self._point.tower:
            with step.reading(Stage.ACTIVATIONS, self._point.name):
                if (stream := self._stream(values[0] if values else None, arguments)) is not None:
                    self._keep(step, call, "out.stream", stream)

    def _fits(self, tensor: torch.Tensor, step: Step) -> bool:
        return self._point.tower or len(_token_rows(tensor)) >= step.rows

    def _keep(self, step: Step, call: int, slot: str, tensor: torch.Tensor) -> None:
        """Store the tensor as [tokens, width] without padding rows. A vision tower's tensor keeps its shape."""
        kept = tensor if self._point.tower else step.own_rows(_token_rows(tensor)).flatten(1)
        step.add(keys.join(self._point.name, slot, call), snapshot(kept))
        step.flush_if_large()


def _token_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Drop the batch axis of 1 that transformers' modules keep, even inside an engine."""
    return tensor[0] if tensor.ndim > 2 and len(tensor) == 1 else tensor
