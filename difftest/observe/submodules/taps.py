"""Hook the sites of one point in an engine's model. A site is found by its module's weights, or by its call."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from difftest.errors import Unreadable
from difftest.observe.calls import activations_in, is_activation, returned_values
from difftest.observe.probe import Probe, Router
from difftest.observe.submodules.rows import exchange, exchange_routes, weights_for
from difftest.observe.wrapping import wrapped
from difftest.trace import records
from difftest.trace.capture import Aligned, Loaded
from difftest.trace.plan import Plan, within
from difftest.trace.submodules import CORE_INPUTS, Site, SiteSide

OnSite = Callable[[Site, torch.Tensor], torch.Tensor | None]
"""A function that takes a site and its rows [tokens, width], and returns their replacement or None."""
_Before = Callable[[list[torch.Tensor]], None]
_After = Callable[[list[Any], list[Any]], None]

_WHOLE = slice(None)
_OUTPUT_ROWS = re.compile(r"\[(?::, )?(\d+):(\d+)\]$")


class Taps:
    """The hooks that call `on_site` for each site of one point. Closing `stack` removes them."""

    def __init__(
        self, stack: ExitStack, probe: Probe, plan: Plan, aligned: Aligned, point: str, on_site: OnSite
    ) -> None:
        self._stack, self._probe, self._plan, self._on_site = stack, probe, plan, on_site
        self._point = next(candidate for candidate in plan.points if candidate.name == point)
        self._root = aligned.modules.get(point)

    def install(self) -> None:
        if self._root is None or self._root in self._probe.unseen_outputs:
            return
        own, name = self._probe.model.get_submodule(self._root), self._point.name
        if self._point.kind == "block":
            self._around(own, partial(self._input, name), self._block_output)
            return
        self._around(own, lambda given: None, partial(self._output, name, "out", _WHOLE))
        for module, holder, columns in self._holders(self._root):
            after = partial(self._output, module, "out", columns)
            self._around(self._probe.model.get_submodule(holder), partial(self._input, module), after)
        for child in own.modules():
            if child is not own and "attention" in type(child).__name__.lower():
                self._around(child, self._core_inputs, partial(self._output, name, "attended", _WHOLE), activations=3)
        for router in self._probe.routers:
            if within(router.module, self._root):
                self._stack.enter_context(wrapped(router.owner, router.method, partial(self._routes, router)))

    def _holders(self, root: str) -> list[tuple[str, str, slice]]:
        """Return (reference module, engine module, columns) for each weighted submodule of the point.

        The engine module holds the reference module's weights. If it is fused, `columns` selects the matching output.
        """
        tensor_owners, tensors = self._probe.tensor_owners, defaultdict(set)
        for tensor in self._point.tensors:
            if tensor in tensor_owners.modules:
                tensors[self._plan.parameters[tensor][0].rpartition(".")[0]].add(tensor)
        loaded = records.read(self._probe.root / f"loaded-{self._probe.rank}.json", Loaded)
        found = []
        for module, wanted in tensors.items():
            holders = set.intersection(*(tensor_owners.modules[tensor] for tensor in wanted))
            holder = max((name for name in holders if name.startswith(root + ".")), key=len, default=None)
            if holder is None or module == self._point.name:
                continue
            fused = tensor_owners.tensors[holder] & self._plan.parameters.keys() != wanted
            if columns := output_columns(loaded, wanted) if fused else _WHOLE:
                found.append((module, holder, columns))
        return found

    def _around(self, module: Any, before: _Before, after: _After, activations: int = 0) -> None:
        running = False

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal running
            given = activations_in(args, kwargs)
            if running or self._probe.step is None or len(given) < activations:
                return original(*args, **kwargs)
            before(given)
            running = True
            try:
                result = original(*args, **kwargs)
            finally:
                running = False
            after(returned_values(result), [*args, *kwargs.values()])
            return result

        # Some models call `module.forward(...)` directly, which bypasses hooks.
        for method in ("_call_impl", "forward"):
            self._stack.enter_context(wrapped(module, method, around))

    def _visit(self, module: str, side: SiteSide, tensor: torch.Tensor) -> None:
        assert self._probe.step is not None
        site = Site(point=self._point.name, module=module, side=side)
        if first := self._probe.step.first_row(len(tensor)):
            tensor = tensor[first:]
        exchange(tensor, self._probe.step.rows, partial(self._on_site, site))

    def _input(self, module: str, given: list[torch.Tensor]) -> None:
        for tensor in given[:1]:
            self._visit(module, "in", tensor)

    def _output(self, module: str, side: SiteSide, columns: slice, values: list[Any], arguments: list[Any]) -> None:
        for tensor in filter(is_activation, values[:1]):
            self._visit(module, side, tensor[..., columns])

    def _core_inputs(self, given: list[torch.Tensor]) -> None:
        for side, tensor in zip(CORE_INPUTS, given, strict=False):
            self._visit(self._point.name, side, tensor)

    def _block_output(self, values: list[Any], arguments: list[Any]) -> None:
        """Visit the block's output plus any residual still to be added, since the reference's value includes it."""
        if not values or not is_activation(output := values[0]) or self._probe.step is None:
            return
        try:
            whole = self._probe._stream(output, arguments)
        except Unreadable:
            return
        if whole is None and len(values) > 1 and is_activation(values[1]) and values[1].shape == output.shape:
            whole = output + values[1]
        waiting = torch.zeros_like(output) if whole is None else (whole - output).nan_to_num(0.0)
        total = output + waiting
        self._visit(self._point.name, "out", total)
        output.copy_(total - waiting)

    def _routes(self, router: Router, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, step = original(*args, **kwargs), self._probe.step
        if step is not None and (chosen := router.chosen(result)) is not None and len(chosen) >= step.rows:
            weights = weights_for(chosen, [getattr(result, "topk_weights", None), *returned_values(result)])
            site = Site(point=self._point.name, module=self._point.name, side="routes")
            if weights is not None:
                exchange_routes(chosen[: step.rows], weights[: step.rows], partial(self._on_site, site))
        return result


def output_columns(loaded: Loaded, tensors: set[str]) -> slice | None:
    """Return the columns of a fused layer's output that come from the largest of `tensors`, if they are contiguous."""
    arrivals = [arrival for name, arrival in (loaded.arrivals or {}).items() if name in tensors]
    largest = max(arrivals, key=lambda arrival: arrival.numel, default=None)
    matches = [_OUTPUT_ROWS.search(place) for place in largest.slices] if largest else []
    bounds = sorted((int(match[1]), int(match[2])) for match in matches if match)
    if not bounds or sum(end - start for start, end in bounds) != bounds[-1][1] - bounds[0][0]:
        return None
    return slice(bounds[0][0], bounds[-1][1])
