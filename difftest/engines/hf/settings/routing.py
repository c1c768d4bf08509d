"""Infer a router's settings from the weights that it returns for known logits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from difftest.trace.settings import Setting, Settings, groups

_ROWS = 8
_SCORING: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
}


class RouterSearch:
    """Hooks that find the router of each mixture of experts: its first submodule to return indices."""

    subject = "the routing"

    def __init__(self, parts: dict[str, Any]) -> None:
        self._mixtures = {
            point: module for point, module in parts.items() if any("expert" in n for n, _ in module.named_modules())
        }
        self._routers: dict[str, tuple[Any, torch.Tensor, int]] = {}

    def install(self, stack: ExitStack) -> None:
        for point, module in self._mixtures.items():
            for inner in module.modules():
                stack.enter_context(inner.register_forward_hook(partial(self._note, point)))

    def _note(self, point: str, module: Any, args: Any, output: Any) -> None:
        chosen = _indices(output)
        if chosen is not None and args and torch.is_tensor(args[0]):
            self._routers.setdefault(point, (module, args[0], chosen.shape[-1]))

    def report(self, settings: Settings, point: str) -> None:
        if point not in self._mixtures:
            return
        fits = []
        if point in self._routers:
            router, example, top_k = self._routers[point]
            settings.put(point, Setting.TOP_K, top_k)
            counts = (getattr(router, name, None) for name in ("num_group", "n_group"))
            settings.put(
                point, Setting.GROUPS, groups(getattr(router, "topk_group", None), next(filter(None, counts), 0))
            )
            fits = list(_fits(router, example))
        if not fits:
            settings.unread.setdefault(point, []).append("Its router computes expert weights in an unknown way.")
        # Several settings can fit: a single renormalised expert has the weight 1 under either scoring function.
        for setting, values in zip(
            (Setting.SCORING, Setting.RENORMALISED, Setting.ROUTED_SCALE), zip(*fits, strict=True), strict=False
        ):
            if len(set(values)) == 1:
                settings.put(point, setting, values[0])


def _indices(output: Any) -> torch.Tensor | None:
    tensors = [value for value in output if torch.is_tensor(value)] if isinstance(output, tuple) else []
    return next((value for value in tensors if value.dtype == torch.long and value.ndim == 2), None)


def _fits(router: Any, example: torch.Tensor) -> Iterator[tuple[str, bool, float]]:
    """Yield each (scoring function, renormalised, scale) that reproduces the router's weights in float32."""
    state = {name: value.float() for name, value in router.named_parameters()}
    matrices = [name for name, value in state.items() if value.ndim == 2]
    if len(matrices) != 1:
        return
    matrix, bias = state[matrices[0]], state.get(matrices[0].removesuffix("weight") + "bias", 0)
    rows = torch.randn(_ROWS, example.shape[-1], generator=torch.Generator().manual_seed(0)).to(matrix)
    rows /= (rows @ matrix.T).std()  # logits near 0 would not tell the functions apart
    output = torch.func.functional_call(router, state, rows if example.ndim == 2 else rows[None])
    if (chosen := _indices(output)) is None:
        return
    candidates = [v for v in output if torch.is_tensor(v) and v.is_floating_point() and v.shape == chosen.shape]
    for weights, scoring, renormalised in itertools.product(candidates, _SCORING, (False, True)):
        scores = _SCORING[scoring](rows @ matrix.T + bias).gather(1, chosen)
        ratio = weights / (scores / scores.sum(1, keepdim=True) if renormalised else scores)
        if torch.allclose(ratio, ratio.mean(), rtol=1e-4):
            yield scoring, renormalised, float(f"{ratio.mean():.6g}")
