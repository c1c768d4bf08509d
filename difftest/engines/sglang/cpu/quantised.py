"""Quantised linear layers and experts.

SGLang picks the scheme as on a recent GPU, and builds, shards and loads the parameters. For FP8 and INT8 it also merges
their scales. The matmuls are replaced, and so is the repacking that only they need.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers import quantization
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization import fp8, marlin_utils, mxfp4, unquant, utils
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.awq import schemes as awq_schemes
from sglang.srt.layers.quantization.compressed_tensors import schemes
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a8_fp8,
    compressed_tensors_w8a8_fp8_moe,
)
from sglang.srt.layers.quantization.gptq import schemes as gptq_schemes
from torch.nn.modules.module import register_module_module_registration_hook

from difftest.checkpoint.rounding import rounded
from difftest.cpu.kernels import quantised, quantised_experts
from difftest.cpu.kernels.quantised_experts import Format
from difftest.engines.sglang.cpu.moe import run_experts
from difftest.observe.quantised import NVFP4, method_of
from difftest.trace.rounding import Rounding


def _fp8_weight(method: Any, layer: Any) -> torch.Tensor:
    return quantised.from_fp8(layer.weight.data, layer.weight_scale.data, layer.logical_widths)


def _packed_weight(method: Any, layer: Any) -> torch.Tensor:
    return quantised.integer_weight(layer, 32 // method.pack_factor, not method.symmetric, method.has_g_idx)


def _gptq_weight(method: Any, layer: Any) -> torch.Tensor:
    config = method.quant_config
    groups = layer.g_idx.data if config.desc_act else None
    return quantised.from_packed_integers(layer.qweight.data.T, layer.scales.data.T, config.weight_bits, None, groups)


def _awq_weight(method: Any, layer: Any) -> torch.Tensor:
    return quantised.from_awq(layer.qweight.data, layer.scales.data, layer.qzeros.data)


def _fp4_weight(method: Any, layer: Any) -> torch.Tensor:
    factor = 1 / layer.weight_global_scale.data.max() if hasattr(layer, "weight_global_scale") else 1.0
    return quantised.from_fp4(layer.weight_packed.data, layer.weight_scale.data, factor)


def _fp8_experts(method: Any, layer: Any) -> Format:
    block, scales = method.weight_block_size, (layer.w13_input_scale, layer.w2_input_scale)
    rounding = Rounding("e4m3", 1, block[1]) if block else Rounding("e4m3", int(layer.w13_weight_scale.ndim > 1))
    return Format(partial(quantised_experts.scaled, block), rounding, scales)


def _packed_experts(method: Any, layer: Any) -> Format:
    if method.actorder not in (None, "static"):
        raise quantised.refusal("experts whose groups are in activation order")
    return Format(partial(quantised_experts.packed, method.num_bits, True))


_WEIGHT_ONLY: dict[str, tuple[Callable[[Any, Any], torch.Tensor], str]] = {
    "CompressedTensorsW8A16Fp8": (_fp8_weight, quantised.FP8_NAME),
    "CompressedTensorsWNA16": (_packed_weight, quantised.INTEGER_NAME),
    "GPTQMarlinLinearScheme": (_gptq_weight, quantised.INTEGER_NAME),
    "AWQLinearScheme": (_awq_weight, quantised.INTEGER_NAME),
    "AWQMarlinLinearScheme": (_awq_weight, quantised.INTEGER_NAME),
    "CompressedTensorsW4A16Fp4": (_fp4_weight, quantised.FP4_NAME),
    "CompressedTensorsW4A16Mxfp4": (_fp4_weight, quantised.FP4_NAME),
}
_EXPERTS: dict[str, Callable[[Any, Any], Format]] = {
    "Fp8MoEMethod": _fp8_experts,
    "CompressedTensorsW8A8Fp8MoE": _fp8_experts,
    "CompressedTensorsWNA16MoE": _packed_experts,
    "CompressedTensorsW4A4Nvfp4MoE": lambda method, layer: quantised_experts.nvfp4(layer, NVFP4),
    "CompressedTensorsW4A16Nvfp4MoE": lambda method, layer: quantised_experts.nvfp4(layer, None),
    "GPTQMarlinMoEScheme": lambda method, layer: Format(
        partial(quantised_experts.gptq, method.quant_config.weight_bits, method.quant_config.desc_act)
    ),
    "AWQMoEScheme": lambda method, layer: Format(quantised_experts.awq),
    "Mxfp4MoEMethod": lambda method, layer: Format(quantised_experts.mxfp4),
}
NAMES = {
    **{method: name for method, (_, name) in _WEIGHT_ONLY.items()},
    **dict.fromkeys(_EXPERTS, quantised.EXPERTS_NAME),
    **dict.fromkeys(("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"), quantised.FP8_NAME),
    "CompressedTensorsW8A8Int8": quantised.INT8_NAME,
    "CompressedTensorsW4A4Fp4": quantised.FP4_NAME,
}
"""The name of each class that has a substitute -> the substitute's name in a report."""


def install() -> None:
    _choose_as_on_a_gpu()
    _replace_fp8_kernels()
    schemes.CompressedTensorsW8A8Int8.apply_weights = _int8_matmul
    schemes.CompressedTensorsW4A4Fp4.process_weights_after_loading = _keep_as_loaded
    schemes.CompressedTensorsW4A4Fp4.apply_weights = _nvfp4_matmul
    classes = {name: kind for m in (schemes, gptq_schemes, awq_schemes, fp8, mxfp4) for name, kind in vars(m).items()}
    for name in _WEIGHT_ONLY.keys() & classes:  # an older release lacks some
        classes[name].process_weights_after_loading = _keep_as_loaded
        classes[name].apply_weights = _weight_only_matmul
    for name in _EXPERTS.keys() & classes:
        classes[name].apply = classes[name].apply_weights = _run_experts
        if _EXPERTS[name] is not _fp8_experts:
            classes[name].process_weights_after_loading = _keep_as_loaded
    if "CompressedTensorsW4A4Nvfp4MoE" in classes:
        classes["CompressedTensorsW4A4Nvfp4MoE"].requires_blackwell = False
        classes["CompressedTensorsW4A4Nvfp4MoE"].load_up_proj_weight_first = False  # that order is CUTLASS's
    register_module_module_registration_hook(_refuse_other_methods)


def _choose_as_on_a_gpu() -> None:
    CompressedTensorsConfig._check_scheme_supported = lambda self, min_capability, error=True: True
    fp8.cutlass_fp8_supported = lambda: True
    marlin_utils._is_cuda = awq._is_cuda = True
    marlin_utils.get_device_capability = lambda *device: (9, 0)
    quantization.QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config


def _replace_fp8_kernels() -> None:
    for module in (fp8, compressed_tensors_w8a8_fp8):
        module.apply_fp8_linear = _fp8_matmul
        module.dispatch_w8a8_block_fp8_linear = lambda *args, **kwargs: _fp8_block_matmul
    for module in (fp8, utils, compressed_tensors_w8a8_fp8_moe):
        module.scaled_fp8_quant = lambda x, scale=None: quantised.to_fp8(x, Rounding("e4m3"), scale)
    fp8.per_token_group_quant_fp8 = lambda weight, width: quantised.to_fp8(weight, Rounding("e4m3", 1))


def _refuse_other_methods(parent: Any, name: str, module: Any) -> None:
    """Refuse a built-in quantisation method that has no substitute. A plugin's matmul may work on a CPU."""
    if not isinstance(module, LinearBase | FusedMoE):
        return
    method = method_of(module)
    kind = next(kind for kind in type(method).__mro__ if not kind.__module__.startswith("sglang.srt.models."))
    if kind.__module__.startswith("sglang.") and kind.__module__ != unquant.__name__ and kind.__name__ not in NAMES:
        raise quantised.refusal(f"{name} ({kind.__name__})")
    if getattr(method, "use_mxfp8", False) or getattr(method, "is_fp4_expert", False):
        raise quantised.refusal(f"{name} (MXFP8, or FP4 experts in an FP8 checkpoint)")


def _keep_as_loaded(self: Any, layer: Any) -> None:
    """Leave the weights as they are."""


def _weight_only_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return quantised.matmul(x, _WEIGHT_ONLY[type(self).__name__][0](self, layer), bias)


def _fp8_matmul(input: Any, weight: Any, weight_scale: Any, input_scale: Any, bias: Any, **kernel: Any) -> torch.Tensor:
    """Stand in for `apply_fp8_linear`, whose weight is [in, out]."""
    values = weight.data.T.float() * weight_scale.data.reshape(-1, 1)
    return quantised.scaled_matmul(rounded(input, Rounding("e4m3", 1), input_scale), values, bias, input.dtype)


def _fp8_block_matmul(
    input: Any, weight: Any, block_size: list[int], weight_scale: Any, input_scale: None = None, bias: Any = None
) -> torch.Tensor:
    values = quantised.from_fp8(weight.data, weight_scale.data, (), block_size)
    return quantised.scaled_matmul(rounded(input, Rounding("e4m3", 1, block_size[1])), values, bias, input.dtype)


def _int8_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Multiply as SGLang's kernel does, which quantises per token whatever the checkpoint says."""
    weight = layer.weight.data.T.float() * layer.weight_scale.data.reshape(-1, 1)
    return quantised.scaled_matmul(rounded(x, Rounding("int8", 1)), weight, bias, x.dtype)


def _nvfp4_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    inputs = rounded(x, NVFP4, 1 / layer.input_global_scale.data.max())
    return quantised.scaled_matmul(inputs, _fp4_weight(self, layer), bias, x.dtype)


def _run_experts(self: Any, layer: Any, dispatch_output: Any) -> Any:
    return run_experts(layer, layer.moe_runner_config, dispatch_output, _EXPERTS[type(self).__name__](self, layer))
