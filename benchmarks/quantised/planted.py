"""Faults in quantised models. A tensor is changed after the engine has processed it, so no weight check sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.detection.planted.parts import around, change_result


def output_too_large(module: Any) -> None:
    change_result(module, lambda output: output * 1.1)


def weight_scale(module: Any) -> None:
    """Make the last projection's scales 10% too large. Of scales that are powers of two, every fourth is doubled."""

    def change(scale: torch.Tensor) -> None:
        if scale.dtype == torch.uint8:
            scale[..., ::4] += 1
        else:
            scale.copy_(scale.float() * 1.1)

    _after_loading(module, ("weight_scale_inv", "weight_scale", "scales"), change)


def input_scale(module: Any) -> None:
    """Quantise and dequantise with a static scale that is far too small, which only clips."""
    _after_loading(module, ("input_scale",), lambda scale: scale.div_(16))


def cache_scale(module: Any) -> None:
    """Write and read the keys with twice their scale, which changes no value on these inputs."""

    def doubled(original: Any, layer: Any) -> None:
        original(layer)
        getattr(layer, "_k_scale", layer.k_scale).mul_(2)

    around(module.attn.quant_method, "process_weights_after_loading", doubled)


def values_unscaled(module: Any) -> None:
    """Write the values with a scale that is 10% smaller than the one that they are read with."""
    around(module.attn, "forward", lambda original, q, k, v, *rest, **named: original(q, k, v * 1.1, *rest, **named))


def zero_points_swapped(module: Any) -> None:
    """Swap the zero points of neighbouring outputs."""
    _after_loading(module, ("qzeros",), lambda words: words.copy_((words & 0x0F0F0F0F) << 4 | words >> 4 & 0x0F0F0F0F))


def zero_point_off_by_one(module: Any) -> None:
    """Add one to every code but the largest, as reading GPTQ's first format as its second does."""

    def change(words: torch.Tensor) -> None:
        for shift in range(0, 32, 4):
            words += (words >> shift & 15 != 15).int() << shift

    _after_loading(module, ("qweight",), change)


def plant(model: Any, faults: dict[str, str]) -> None:
    """Plant each fault in its module. vLLM's gpt-oss calls its attention `attn`."""
    modules = dict(model.named_modules())
    for module, fault in faults.items():
        globals()[fault](modules.get(module) or modules[module.replace("self_attn", "attn")])


def _after_loading(module: Any, names: tuple[str, ...], change: Callable[[torch.Tensor], object]) -> None:
    """Change the first of `names` that the module's last projection has."""
    (layer,) = (
        layer
        for name, layer in module.named_modules()
        if name in ("o_proj", "down_proj") or "w2" in str(layer._parameters.keys())
    )

    def process(original: Any, processed: Any) -> None:
        original(processed)
        held = (getattr(layer, prefix + name, None) for name in names for prefix in ("", "w2_"))
        if processed is layer and not vars(layer).get("planted"):
            layer.planted = True
            change(next(tensor for tensor in held if tensor is not None).data)

    around(layer.quant_method, "process_weights_after_loading", process)
