"""Read how SGLang's quantised layers and caches round. Only their private attributes say so."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from difftest.observe.quantised import MXFP8, method_of
from difftest.trace.rounding import Rounding


def activations(layer: Any, suggested: Rounding | None) -> Rounding | None:
    """Return the kernel's rounding, where it is not what the layer's parameters suggest."""
    method = method_of(layer)
    name = type(method).__name__
    if "A16" in name or getattr(method, "use_marlin", False):
        return None
    if "Mxfp4" in name:
        blackwell = getattr(method, "_fi_kernel", None) in ("trtllm_sm100", "cutlass_sm120")
        in_fp8 = blackwell and getattr(method, "flashinfer_mxfp4_moe_precision", None) != "bf16"
        in_fp8 = in_fp8 or getattr(method, "use_deep_gemm", False) or getattr(method, "_use_sm90_humming", False)
        return MXFP8 if in_fp8 else None
    if name == "CompressedTensorsW8A8Int8":  # it loads a static scale, and does not use it
        return Rounding("int8", 1)
    per_expert = hasattr(layer, "w13_weight_scale") and layer.w13_weight_scale.ndim == 1
    return replace(suggested, rows=0) if suggested and per_expert else suggested


def cache_scale(attention: Any, kind: str) -> float:
    """Return the scale of an attention layer's FP8 keys or values. The pools of latent rows take no scale."""
    scale = {"key": attention.k_scale, "value": attention.v_scale}.get(kind)
    return 1.0 if scale is None else float(scale)
