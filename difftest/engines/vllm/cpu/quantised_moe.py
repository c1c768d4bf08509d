"""Quantised experts. vLLM's methods build and load the parameters, and for FP8 also merge their scales."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import Mock

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from difftest.cpu.kernels import quantised, quantised_experts
from difftest.cpu.kernels.quantised_experts import Format
from difftest.engines.vllm.cpu.moe import run_experts
from difftest.engines.vllm.quantised import activations
from difftest.observe.quantised import NVFP4
from difftest.observe.wrapping import wrap
from difftest.trace.rounding import Rounding

_METHODS = "vllm.model_executor.layers.quantization."
_COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
_ORACLES = "vllm.model_executor.layers.fused_moe.oracle."
_BACKENDS = {
    "select_fp8_moe_backend": "fp8.Fp8MoeBackend.TRITON",
    "select_int8_moe_backend": "int8.Int8MoeBackend.TRITON",
    "select_wna16_moe_backend": "int_wna16.WNA16MoEBackend.MARLIN",
    "select_mxfp4_moe_backend": "mxfp4.Mxfp4MoeBackend.MARLIN",
    "select_nvfp4_moe_backend": "nvfp4.NvFp4MoeBackend.VLLM_CUTLASS",
}
"""Each function that picks a kernel -> the backend whose padding and checks the CPU route gets."""


def _fp8(method: Any, layer: Any) -> Format:
    config = method.moe_quant_config
    decode = partial(quantised_experts.scaled, config.block_shape)
    return Format(decode, activations(layer, None), (config.a1_scale, config.a2_scale))


_FORMATS: dict[str, Callable[[Any, Any], Format]] = {
    "fp8.Fp8MoEMethod": _fp8,
    "online.fp8.Fp8PerTensorOnlineMoEMethod": _fp8,
    "online.fp8.Fp8PerBlockOnlineMoEMethod": _fp8,
    "online.fp8.Fp8PtpcOnlineMoEMethod": _fp8,
    f"{_COMPRESSED}w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    f"{_COMPRESSED}w8a8_int8.CompressedTensorsW8A8Int8MoEMethod": lambda method, layer: Format(
        partial(quantised_experts.scaled, None), Rounding("int8", 1)
    ),
    f"{_COMPRESSED}wna16.CompressedTensorsWNA16MoEMethod": lambda method, layer: Format(
        partial(quantised_experts.packed, method.num_bits, getattr(method, "is_transposed", True))
    ),
    f"{_COMPRESSED}w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod": lambda method, layer: quantised_experts.nvfp4(
        layer, None if method.use_a16 else NVFP4
    ),
    "auto_gptq.AutoGPTQMoEMethod": lambda method, layer: Format(
        partial(quantised_experts.gptq, method.quant_config.weight_bits, method.quant_config.desc_act)
    ),
    "auto_awq.AutoAWQMoEMethod": lambda method, layer: Format(quantised_experts.awq),
    "mxfp4.GptOssMxfp4MoEMethod": lambda method, layer: Format(quantised_experts.mxfp4),
}
SUBSTITUTED: set[type] = set()


class _NoKernel:
    """The class of kernel that each selection returns."""

    @staticmethod
    def is_monolithic() -> bool:
        return False


def install() -> None:
    """Refuse a built-in method that has no substitute, and patch the others when they are first used."""
    build = FusedMoEMethodBase.__init__

    def build_with_substitute(self: Any, *args: Any, **kwargs: Any) -> None:
        method = type(self)
        if method.__module__.startswith(_METHODS) and method not in SUBSTITUTED:
            if (format_of := _FORMATS.get(f"{method.__module__.removeprefix(_METHODS)}.{method.__name__}")) is None:
                raise quantised.refusal(f"quantised experts ({method.__name__})")
            _substitute(method, format_of)
        build(self, *args, **kwargs)

    FusedMoEMethodBase.__init__ = build_with_substitute


def _substitute(method: Any, format_of: Callable[[Any, Any], Format]) -> None:
    SUBSTITUTED.add(method)
    module: Any = importlib.import_module(method.__module__)
    oracle: Any = importlib.import_module(f"{_ORACLES}fp8")
    for owner in (module, oracle):  # some methods import from the oracle inside their functions
        owner.make_fp8_moe_kernel = Mock
        for function, backend in _BACKENDS.items():
            if hasattr(owner, function):
                setattr(owner, function, partial(_select, backend))

    def apply(self: Any, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **shared: Any) -> torch.Tensor:
        return run_experts(layer, self.moe, x, topk_weights, topk_ids, format_of(self, layer))

    method.apply = apply
    if format_of is _fp8:
        wrap(method, "process_weights_after_loading", _without_kernel)
    else:
        method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda self, layer: None


def _select(backend: str, *args: Any, **kwargs: Any) -> tuple[Any, type]:
    module, kind, name = backend.split(".")
    return getattr(importlib.import_module(_ORACLES + module), kind)[name], _NoKernel


def _without_kernel(original: Any, method: Any, layer: Any) -> None:
    """Let the method prepare the weights, and drop the mock kernel, so that the layer calls `apply`."""
    original(method, layer)
    method.moe_kernel = None
