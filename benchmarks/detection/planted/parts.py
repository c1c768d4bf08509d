"""Find and wrap the modules that faults are planted in, in either engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

LAYER = 1

Change = Callable[[torch.Tensor], torch.Tensor]


def is_vllm(model: Any) -> bool:
    return type(model).__module__.startswith("vllm.")


def block(model: Any) -> Any:
    return model.model.layers[LAYER]


def kernel(model: Any) -> Any:
    """Return the attention layer, which takes q, k and v and writes the KV cache."""
    return block(model).self_attn.attn


def router(model: Any) -> Any:
    """Return the object with the MoE routing settings."""
    if is_vllm(model):
        return next(module.router for module in block(model).modules() if hasattr(module, "router"))
    return _top_k(model).topk_config


def through_fp8(tensor: torch.Tensor) -> torch.Tensor:
    """Quantise to FP8 E4M3 with a per-tensor scale, and dequantise."""
    scale = tensor.float().abs().max().clamp(min=1e-12) / 448
    return ((tensor.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(tensor.dtype)


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace calls to `owner.name(...)` with `replacement(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def change_input(module: Any, change: Change) -> None:
    around(module, "forward", lambda original, first, *args, **kwargs: original(change(first), *args, **kwargs))


def change_result(owner: Any, change: Change, method: str = "forward") -> None:
    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

    around(owner, method, changed)


def change_routing(model: Any, change: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    """Call `change(weights, ids)` on each routing result. It edits both [tokens, k] tensors in place."""

    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        change(result[0], result[1])
        return result

    owner, method = (router(model), "select_experts") if is_vllm(model) else (_top_k(model), "forward")
    around(owner, method, changed)


def _top_k(model: Any) -> Any:
    return next(module for module in block(model).modules() if hasattr(module, "topk_config"))
