"""Quantised linear layers. SGLang builds, shards and loads the parameters; repacking and the matmul are replaced."""

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW8A8Fp8,
    CompressedTensorsW8A16Fp8,
    CompressedTensorsWNA16,
)
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from torch.nn.modules.module import register_module_module_registration_hook

from difftest.cpu.kernels import quantised

FP8_METHODS = (Fp8LinearMethod, CompressedTensorsW8A8Fp8, CompressedTensorsW8A16Fp8)
INTEGER_METHODS = (CompressedTensorsWNA16,)


def install() -> None:
    CompressedTensorsConfig._check_scheme_supported = lambda self, min_capability, error=True: True
    for method in (*FP8_METHODS, *INTEGER_METHODS):
        method.process_weights_after_loading = _keep_as_loaded
    Fp8LinearMethod.apply = _fp8_matmul
    CompressedTensorsW8A8Fp8.apply_weights = CompressedTensorsW8A16Fp8.apply_weights = _fp8_matmul
    CompressedTensorsWNA16.apply_weights = _integer_matmul
    register_module_module_registration_hook(_refuse_other_methods)


def matmul_of(module: Any) -> Any:
    """Return the object that runs a linear or expert layer's matmul. With compressed-tensors, that is its scheme."""
    return getattr(module, "scheme", None) or getattr(module, "quant_method", None)


def _refuse_other_methods(parent: Any, name: str, module: Any) -> None:
    """Refuse a built-in quantisation method that has no substitute. A plugin's matmul may work on a CPU."""
    if not isinstance(module, LinearBase | FusedMoE):
        return
    method = type(matmul_of(module))
    is_built_in = method.__module__.startswith("sglang.")
    if is_built_in and method.__module__ != unquant.__name__ and method not in (*FP8_METHODS, *INTEGER_METHODS):
        raise quantised.refusal(f"{name} ({method.__name__})")


def _keep_as_loaded(self: Any, layer: Any) -> None:
    if not getattr(self, "is_checkpoint_fp8_serialized", True) or getattr(self, "use_mxfp8", False):
        raise quantised.refusal("MXFP8, or FP8 that is quantised while loading")


def _fp8_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    block = getattr(self, "weight_block_size", None)
    return quantised.matmul(x, quantised.from_fp8(layer.weight.data, scale.data, layer.logical_widths, block), bias)


def _integer_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    weight = quantised.integer_weight(layer, 32 // self.pack_factor, not self.symmetric, self.has_g_idx)
    return quantised.matmul(x, weight, bias)
