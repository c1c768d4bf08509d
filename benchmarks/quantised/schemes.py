"""The schemes of the sweep, and the faults that are planted in each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from benchmarks.detection.faults import ENGINES
from benchmarks.quantised import formats

_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": _SIZES | {"intermediate_size": 256},
    "llama": _SIZES | {"intermediate_size": 256},
    "qwen3_moe": _SIZES | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _SIZES | {"hidden_size": 192, "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2},
}


@dataclass(frozen=True)
class Scheme:
    format: formats.Format | None
    """How the checkpoint is stored. None leaves it in bfloat16."""
    model: str = "qwen3"
    """A key of `MODELS`, or of the detection benchmark's trained models."""
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    engines: tuple[str, ...] = ENGINES
    in_attention: str | None = None
    """A further fault for an attention module."""
    zero_point: str | None = None
    has_weight_scales: bool = True

    @property
    def faults(self) -> dict[str, str]:
        """Module -> the function of `planted` that is applied to it. One run has them all."""
        faults = {
            "0.self_attn": "output_too_large",
            "0.mlp": "output_too_large",
            "1.self_attn": self.in_attention,
            "1.mlp": "weight_scale" if self.has_weight_scales else None,
            "2.mlp": self.zero_point,
        }
        return {f"model.layers.{module}": fault for module, fault in faults.items() if fault}


def _cache(vllm: str, sglang: str) -> dict[str, dict[str, Any]]:
    return {"vllm": {"kv_cache_dtype": vllm}, "sglang": {"kv_cache_dtype": sglang}}


_FP8_CACHE, _ONLINE = _cache("fp8", "fp8_e4m3"), {engine: {"quantization": "fp8"} for engine in ENGINES}
_ONLY_CACHE: dict[str, Any] = {"in_attention": "values_unscaled", "has_weight_scales": False}
_MOE, _VLLM = "qwen3_moe", ("vllm",)

MAIN = {
    "fp8": Scheme(formats.FP8_DYNAMIC),
    "fp8-block": Scheme(formats.FP8_BLOCK),
    "fp8-cache": Scheme(None, args=_FP8_CACHE, **_ONLY_CACHE),
    "gptq": Scheme(formats.GPTQ, zero_point="zero_point_off_by_one"),
    "awq": Scheme(formats.AWQ, zero_point="zero_points_swapped"),
    "mxfp4-experts": Scheme(formats.MXFP4_EXPERTS, "gpt_oss"),
}
"""The schemes that run with every seed."""
SCHEMES = MAIN | {
    "fp8-static": Scheme(formats.FP8_STATIC, in_attention="input_scale"),
    # SGLang's Qwen3 does not load a cache's scales.
    "fp8-scaled-cache": Scheme(formats.FP8_WITH_CACHE, "llama", _FP8_CACHE, in_attention="cache_scale"),
    "fp8-trained": Scheme(formats.FP8_DYNAMIC, "smollm2", _FP8_CACHE, in_attention="values_unscaled"),
    "fp8-online": Scheme(None, args=_ONLINE),
    "e5m2-cache": Scheme(None, args=_cache("fp8_e5m2", "fp8_e5m2"), **_ONLY_CACHE),
    "int8-cache": Scheme(None, args={"vllm": {"kv_cache_dtype": "int8_per_token_head"}}, engines=_VLLM, **_ONLY_CACHE),
    "int8": Scheme(formats.INT8_DYNAMIC),
    "int8-static": Scheme(formats.INT8_STATIC, engines=_VLLM),  # SGLang fails to load a fused layer's input scales
    "mxfp4": Scheme(formats.MXFP4),
    "nvfp4": Scheme(formats.NVFP4),
    "nvfp4-modelopt": Scheme(formats.MODELOPT_NVFP4, engines=_VLLM),
    "fp8-experts": Scheme(formats.FP8_DYNAMIC, _MOE),
    "fp8-block-experts": Scheme(formats.FP8_BLOCK, _MOE),
    "fp8-static-experts": Scheme(formats.FP8_STATIC, _MOE),
    "fp8-online-experts": Scheme(None, _MOE, _ONLINE),
    "int8-experts": Scheme(formats.INT8_DYNAMIC, _MOE, engines=_VLLM),
    "w4a16-experts": Scheme(formats.W4A16, _MOE),
    "gptq-experts": Scheme(formats.GPTQ, _MOE, zero_point="zero_point_off_by_one"),
    "awq-experts": Scheme(formats.AWQ, _MOE, zero_point="zero_points_swapped"),
    "nvfp4-experts": Scheme(formats.NVFP4, _MOE),
}
