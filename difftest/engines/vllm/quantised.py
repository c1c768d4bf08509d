"""Read how vLLM's quantised layers and caches round. Only their kernels' private attributes say so."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from difftest.checkpoint.rounding import DTYPES, FORMATS
from difftest.observe.quantised import MXFP4, MXFP8, NVFP4, method_of
from difftest.trace.rounding import QuantisedCache, Rounding

_BY_NAME = {"nvfp4": NVFP4, "mxfp4": MXFP4, "mxfp8": MXFP8}
CACHE_ROUNDINGS = {
    "fp8": Rounding("e4m3", static=True),
    "fp8_e4m3": Rounding("e4m3", static=True),
    "fp8_e5m2": Rounding("e5m2", static=True),
    "fp8_per_token_head": Rounding("e4m3", 1),
    "int8_per_token_head": Rounding("int8", 1),
}
_SCALE_BYTES = 4
"""With a scale for each token and head, a float32 follows the head's keys and another its values."""


@dataclass(frozen=True)
class CacheCoding:
    """The format of one attention layer's quantised cache."""

    module: Any
    rounding: Rounding
    widths: dict[str, int]
    dtype: torch.dtype

    @classmethod
    def of(cls, module: Any, widths: dict[str, int], dtype: torch.dtype) -> CacheCoding | None:
        """Return the layer's format, or None if its cache is not quantised or has a layout of its own."""
        rounding = CACHE_ROUNDINGS.get(getattr(module, "kv_cache_dtype", ""))
        if rounding is None or not widths or module.kv_cache.itemsize != 1:
            return None
        if rounding.format == "e5m2" and type(module.impl).__name__ == "TritonAttentionImpl":
            rounding = replace(rounding, format="e4m3")  # its kernels view every FP8 cache as this
        width = sum(widths.values()) + (0 if rounding.static else _SCALE_BYTES * len(widths))
        return cls(module, rounding, widths, dtype) if module.kv_cache.shape[-1] == width else None

    def described(self, layer: int) -> QuantisedCache:
        scales = {kind: self._scale(kind).flatten().tolist() for kind in self.widths if self.rounding.static}
        return QuantisedCache(layer=layer, rounding=self.rounding, scales=scales)

    def decoded(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Split bytes [tokens, heads, width] into each kind's values, as the attention kernel reads them."""
        extra = 0 if self.rounding.static else _SCALE_BYTES
        parts = rows.view(torch.uint8).split([width + extra for width in self.widths.values()], -1)
        found = []
        for (kind, width), part in zip(self.widths.items(), parts, strict=True):
            scale = part[..., width:].contiguous().view(torch.float32) if extra else self._scale(kind)
            found.append((part[..., :width].view(DTYPES[self.rounding.format]).float() * scale).to(self.dtype))
        return found

    def _scale(self, kind: str) -> torch.Tensor:
        """Return the static scale, as [1, 1] or [heads, 1]."""
        return (self.module._v_scale if kind == "value" else self.module._k_scale).reshape(-1, 1)


def activations(layer: Any, suggested: Rounding | None) -> Rounding | None:
    """Return the kernel's rounding. A release without these attributes gets what the layer's parameters suggest."""
    method = method_of(layer)
    if (experts := getattr(method, "moe_quant_config", None)) is not None:
        return _of_experts(experts, suggested)
    parts = getattr(method, "__dict__", {}).values()
    kernel = next((part for part in parts if hasattr(part, "executed_activation_key")), None)
    config = getattr(kernel, "config", None)
    if kernel is None or config is None:
        return suggested
    if hasattr(config, "act_type"):  # packed integers
        return Rounding(FORMATS[config.act_type], 1) if config.act_type in FORMATS else None
    if hasattr(config, "input_symmetric"):
        return suggested and replace(suggested, symmetric=config.input_symmetric)
    if not hasattr(config, "activation_quant_key"):
        return suggested and kernel.executed_activation_key(suggested)
    if (key := kernel.executed_activation_key(config.activation_quant_key)) is None:
        return None
    if key.dtype not in FORMATS:
        return MXFP4
    rows, columns = (max(0, size) for size in key.scale.group_shape)
    exponents = not key.scale.dtype.is_floating_point or bool(suggested and suggested.power_of_two)
    return Rounding(FORMATS[key.dtype], rows, columns, static=key.scale.static, power_of_two=exponents)


def _of_experts(config: Any, suggested: Rounding | None) -> Rounding | None:
    dtype = config.quant_dtype
    if dtype is None or dtype not in FORMATS:
        return dtype and _BY_NAME.get(dtype, suggested)
    if config.block_shape:
        exponents = bool(suggested and suggested.power_of_two)
        return Rounding(FORMATS[dtype], 1, config.block_shape[1], power_of_two=exponents)
    return Rounding(FORMATS[dtype], int(config.per_act_token_quant), static=config.a1_scale is not None)
