"""Hook the reference so that a callback can read and replace the tensor at each site of one point."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import modeling_utils

from difftest.observe.calls import activations_in, is_activation, returned_values
from difftest.observe.submodules.rows import exchange, exchange_routes, weights_for
from difftest.observe.wrapping import wrapped
from difftest.trace.plan import Point
from difftest.trace.submodules import CORE_INPUTS, Site, SiteSide

OnSite = Callable[[Site, torch.Tensor], torch.Tensor | None]
"""A callback that takes a site and its [tokens, width] value, and returns a replacement or None."""

_NO_OPS = (torch.nn.Dropout, torch.nn.Identity)


class SiteWalk:
    """The hooks on one point for one forward pass. After the pass, the attributes describe the point's structure."""

    def __init__(self, model: Any, point: Point, tokens: int, on_site: OnSite) -> None:
        self.sites: dict[Site, list[str]] = {}
        """Each site, in execution order -> the modules without weights that ran since the previous site."""
        self.rotary = False
        self.router: str | None = None
        self.experts: str | None = None
        self.expert_count: int | None = None
        self.module = model.get_submodule(point.name)
        self._point, self._tokens, self._on_site = point, tokens, on_site
        self._since: list[str] = []
        self._inputs: list[torch.Tensor] = []
        self._branching = False
        """Whether the current module has the same input tensor as an earlier one, as `up_proj` has after `gate_proj`.
        """

    @contextmanager
    def watching(self) -> Iterator[None]:
        point = self._point
        with ExitStack() as stack:
            stack.enter_context(self.module.register_forward_pre_hook(self._enter, with_kwargs=True))
            stack.enter_context(self.module.register_forward_hook(partial(self._after, point.name), prepend=True))
            for name, child in self.module.named_modules(prefix=point.name) if point.kind == "part" else ():
                if child is self.module:
                    continue
                if next(child.parameters(recurse=False), None) is not None:
                    stack.enter_context(child.register_forward_pre_hook(partial(self._before, name), with_kwargs=True))
                    stack.enter_context(child.register_forward_hook(partial(self._after, name)))
                elif next(child.children(), None) is None and not isinstance(child, _NO_OPS):
                    stack.enter_context(child.register_forward_hook(partial(self._passed, name)))
            functions = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", None)
            if hasattr(functions, "get_interface"):  # the attention core is a function, not a module
                stack.enter_context(wrapped(functions, "get_interface", self._interface))
            yield

    def _swap(self, module: str, side: SiteSide, rows: torch.Tensor) -> torch.Tensor | None:
        site = Site(point=self._point.name, module=module, side=side)
        if site in self.sites:  # a module that runs twice is measured on its first call
            return None
        # An activation function may run before a parallel projection (`up_proj`), although its result goes to a later
        # one (`down_proj`). It is attributed to the site that receives its result.
        follows = module == self._point.name if side == "out" else not self._branching
        self.sites[site], self._since = (self._since, []) if follows else ([], self._since)
        return self._on_site(site, rows)

    def _visit(self, module: str, side: SiteSide, tensor: torch.Tensor, heads_first: bool | None = None) -> None:
        exchange(tensor, self._tokens, partial(self._swap, module, side), heads_first=heads_first)

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        tables = any(isinstance(value, tuple) and len(value) == 2 for value in (*args, *kwargs.values()))
        self.rotary = tables or any("rotary" in type(child).__name__.lower() for child in module.modules())
        if self._point.kind == "block" and (given := activations_in(args, kwargs)):
            self._visit(self._point.name, "in", given[0])

    def _before(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        arguments = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        chosen = next((value for value in arguments if not value.is_floating_point() and value.ndim == 2), None)
        if chosen is not None and (weights := weights_for(chosen, arguments[1:])) is not None:
            self.experts, self.router = name, next((site.module for site in reversed(self.sites)), None)
            self.expert_count = len(next(module.parameters()))
            exchange_routes(chosen, weights, partial(self._swap, self._point.name, "routes"))
        elif given := activations_in(args, kwargs):
            self._branching = any(given[0] is earlier for earlier in self._inputs)
            self._inputs.append(given[0])
            self._visit(name, "in", given[0])
            self._branching = False

    def _after(self, name: str, module: Any, args: Any, output: Any) -> None:
        # An engine's experts module also routes, scales or adds, so only the point's output is comparable.
        for first in filter(is_activation, returned_values(output)[:1] if name != self.experts else ()):
            self._visit(name, "out", first)

    def _passed(self, name: str, module: Any, args: Any, output: Any) -> None:
        if self.experts is None or not name.startswith(self.experts + "."):
            self._since.append(name)

    def _interface(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return partial(self._attend, original(*args, **kwargs))

    def _attend(self, function: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self._point.kind == "block" or not any(module is own for own in self.module.modules()):
            return function(module, *args, **kwargs)
        for side, tensor in zip(CORE_INPUTS, args, strict=False):
            self._visit(self._point.name, side, tensor, heads_first=True)
        result = function(module, *args, **kwargs)
        self._visit(self._point.name, "attended", result[0], heads_first=False)
        return result
