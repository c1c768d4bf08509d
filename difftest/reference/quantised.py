"""Make a pass of the reference round as the engine's quantised kernels and caches do.

The engine says only which formats it uses. Every static scale comes from the checkpoint, so an engine that clips or
underflows because of a wrong scale is further off than this pass.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from difftest.checkpoint.rounding import rounded
from difftest.checkpoint.scales import StoredScales
from difftest.engines.hf.cache import RowChange
from difftest.trace.capture import Aligned
from difftest.trace.plan import Plan, within
from difftest.trace.rounding import Kernel, QuantisedCache, Rounding, WrongScale

_MATMULS = ("matmul", "mm", "bmm", "__matmul__")
_SAME_VALUES = ("to", "float", "type", "type_as", "contiguous", "t", "transpose", "__get__")
_SCALE_TOLERANCE = 0.01
"""A loader may pass a scale through bfloat16."""


Around = Callable[[Any], AbstractContextManager[None]]
"""A function of the model that returns a context for its passes."""


def unchanged(model: Any) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass(frozen=True)
class _Matmul:
    """What happens to the operands of a matmul with one of the reference's parameters."""

    activations: Rounding | None
    scale: float | None
    zero: float | None
    weights: Rounding | None
    weight_scales: dict[int | None, float] = field(default_factory=dict)
    """Expert, or None for a plain matrix -> the one scale that the engine gives a fused weight."""


class QuantisedKernels:
    """The quantised kernels and caches of one engine, on all its ranks. It is false if there are none."""

    def __init__(self, checkpoint: str, plan: Plan, ranks: list[Aligned]) -> None:
        self._plan, self._stored = plan, StoredScales(Path(checkpoint))
        self._caches = [cache for rank in ranks for cache in rank.quantised_caches]
        self._tensors: dict[str, list[str]] = {}
        for tensor, parameters in plan.parameters.items():
            self._tensors.setdefault(parameters[0], []).append(tensor)
        kernels = {name: kernel for rank in ranks for kernel in rank.kernels for name in kernel.parameters}
        matmuls = {name: self._matmul(name, kernel) for name, kernel in kernels.items()}
        self._matmuls = {name: matmul for name, matmul in matmuls.items() if matmul.activations or matmul.weights}

    def __bool__(self) -> bool:
        return bool(self._matmuls or self._caches)

    def rounds_router(self, point: str, experts: int) -> bool:
        """Return whether the engine quantises the router of an MoE layer: its block's matrix with a row per expert."""
        found = self._plan.point_of(point)
        inside = (name for name in self._matmuls if within(name, (found and found.block) or point))
        return any(self._stored.rows(self._tensors.get(name, [])) == experts for name in inside)

    def notes(self) -> list[str]:
        """Say which rounding the baseline includes."""
        found: dict[str, set[Rounding | None]] = {
            "activations": {matmul.activations for matmul in self._matmuls.values()},
            "weights": {matmul.weights for matmul in self._matmuls.values()},
            "the K/V cache": {cache.rounding for cache in self._caches},
        }
        parts = sorted(f"{what} to {one}" for what, roundings in found.items() for one in roundings if one)
        return [f"The rounding baseline quantises as the engine does: {'; '.join(parts)}."] if parts else []

    def wrong_scales(self) -> list[WrongScale]:
        """Return the caches whose static scale is not the checkpoint's. A rank holds only its own heads' scales."""
        found = {}
        for cache in self._caches:
            for kind, scales in cache.scales.items():
                if tensor := self._stored.cache_tensor(cache.layer, kind):
                    ours = self._stored.values(tensor)
                    for theirs, right in _differing(scales, ours)[:1]:
                        found[cache.layer, kind] = WrongScale(
                            layer=cache.layer, kind=kind, tensor=tensor, engine=theirs, checkpoint=right
                        )
        return [*found.values()]

    @contextmanager
    def over(self, model: Any) -> Iterator[None]:
        """Round in the passes of `model` inside this context. A `RowWatch` entered earlier sees the rounded rows."""
        owners: dict[str, dict[str, _Matmul]] = {}
        for name, matmul in self._matmuls.items():
            owner, _, leaf = name.rpartition(".")
            owners.setdefault(owner, {})[leaf] = matmul
        caches, queries = {cache.layer: cache for cache in self._caches}, _Queries()
        with ExitStack() as stack:
            for owner, matmuls in owners.items():
                _during_calls(stack, model.get_submodule(owner), partial(_Operands, matmuls))
            for point in {self._plan.cache_point(layer, "key") for layer in caches}:
                if point is not None:
                    _during_calls(stack, model.get_submodule(point), lambda module: queries)
            if caches:
                stack.enter_context(RowChange(partial(self._cached, caches, queries)).over(model))
            yield

    def _matmul(self, parameter: str, kernel: Kernel) -> _Matmul:
        tensors, inputs, weights = self._tensors.get(parameter, []), kernel.activations, kernel.weights
        scale, zero = self._stored.input_scale(tensors) if inputs and inputs.static else (None, None)
        if weights is None or not self._stored.any_quantised(tensors):
            return _Matmul(inputs, scale, zero, weights)  # the engine quantised the weight as it loaded it
        if weights.format == "e2m1" or (weights.rows and not weights.power_of_two):
            return _Matmul(inputs, scale, zero, None)
        if weights.power_of_two:
            return _Matmul(inputs, scale, zero, weights)
        # A kernel with one scale for a fused weight rounds each part again, to the largest of the parts' scales.
        shared: dict[int | None, float] = {}
        plain = parameter.endswith(".weight")
        siblings = [other for other in kernel.parameters if other.rsplit(".", 2)[0] == parameter.rsplit(".", 2)[0]]
        parts = [tensor for other in siblings for tensor in self._tensors.get(other, [])] if plain else tensors
        for tensor, value in (scales := self._stored.weight_scales(parts)).items():
            expert = None if plain else int(re.findall(r"\.(\d+)(?=\.)", f".0.{tensor}")[-1])
            shared[expert] = max(value, shared.get(expert, 0.0))
        return _Matmul(inputs, scale, zero, weights if len({*scales.values()}) > len(shared) else None, shared)

    def _cached(
        self, caches: dict[int, QuantisedCache], queries: _Queries, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Round the rows that enter a layer's cache, both [batch, heads, tokens, width]."""
        if (cache := caches.get(layer)) is None:
            return keys, values

        def through_cache(kind: str, rows: torch.Tensor) -> torch.Tensor:
            if not cache.rounding.static:
                return rounded(rows, cache.rounding).to(rows.dtype)
            tensor = self._stored.cache_tensor(layer, kind)
            scales = torch.tensor(self._stored.values(tensor) if tensor else [1.0], device=rows.device)
            scale = scales[:, None, None] if len(scales) == rows.shape[1] else scales.max()
            return rounded(rows, cache.rounding, scale).to(rows.dtype)

        queries.round_next = partial(through_cache, "query") if cache.rounding.static else None
        return through_cache("key", keys), through_cache("key" if "latent" in cache.scales else "value", values)


def _during_calls(stack: ExitStack, module: torch.nn.Module, mode: Callable[[Any], TorchFunctionMode]) -> None:
    """Keep `mode(module)` active during each call of `module`, until `stack` closes."""
    active: list[TorchFunctionMode] = []

    def enter(module: Any, args: Any) -> None:
        active.append(mode(module).__enter__())

    def leave(module: Any, args: Any, output: Any) -> None:
        if active:
            active.pop().__exit__(None, None, None)

    stack.enter_context(module.register_forward_pre_hook(enter))
    stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))


class _Operands(TorchFunctionMode):
    """A mode that rounds the operands of every matmul with one of a module's quantised parameters, or one expert's."""

    def __init__(self, matmuls: dict[str, _Matmul], module: Any) -> None:
        super().__init__()
        self._weights: dict[int, tuple[torch.Tensor, _Matmul, int | None]] = {}
        """A tensor's id -> the tensor, which keeps the id in use, its matmul and its expert."""
        for leaf, matmul in matmuls.items():
            weight = getattr(module, leaf)
            self._weights[id(weight)] = weight, matmul, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args = getattr(func, "__name__", ""), [*args]
        at = 2 if name == "addmm" else 1
        if name in (*_MATMULS, "linear", "addmm") and len(args) > at and id(args[at]) in self._weights:
            weight, matmul, expert = self._weights[id(args[at])]
            if matmul.activations is not None:
                args[at - 1] = rounded(args[at - 1], matmul.activations, matmul.scale, matmul.zero).to(weight.dtype)
            if matmul.weights is not None:
                stored = weight if name == "linear" else weight.mT
                stored = rounded(stored, matmul.weights, matmul.weight_scales.get(expert)).to(weight.dtype)
                args[at] = stored if name == "linear" else stored.mT
        result = func(*args, **(kwargs or {}))
        if args and id(args[0]) in self._weights and isinstance(result, torch.Tensor):
            weight, matmul, expert = self._weights[id(args[0])]
            if name == "__getitem__" and (weight.ndim, result.ndim) == (3, 2) and not isinstance(args[1], tuple):
                self._weights[id(result)] = result, matmul, int(args[1])
            elif name in _SAME_VALUES:
                self._weights[id(result)] = result, matmul, expert
        return result


class _Queries(TorchFunctionMode):
    """A mode that rounds the queries of the attention that follows a write to an FP8 cache, as most kernels do."""

    def __init__(self) -> None:
        super().__init__()
        self.round_next: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attends = getattr(func, "__name__", "") in (*_MATMULS, "scaled_dot_product_attention")
        if attends and self.round_next is not None and args and args[0].ndim == 4:
            args, self.round_next = (self.round_next(args[0]), *args[1:]), None
        return func(*args, **(kwargs or {}))


def _differing(scales: list[float], stored: list[float]) -> list[tuple[float, float]]:
    """Pair a rank's scales with the run of heads that fits them best, and return the pairs that differ."""
    if len(set(scales)) == 1 or len(scales) > len(stored):
        runs = [[one] * len(scales) for one in sorted(stored, reverse=True)]
    else:
        runs = [stored[start : start + len(scales)] for start in range(len(stored) - len(scales) + 1)]
    pairs = ([*zip(scales, run, strict=True)] for run in runs)
    return min(([pair for pair in run if not math.isclose(*pair, rel_tol=_SCALE_TOLERANCE)] for run in pairs), key=len)
