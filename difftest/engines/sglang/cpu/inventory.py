"""List the substitutes that a built SGLang model uses."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import attention_backends

from difftest.cpu import all_modules
from difftest.cpu.kernels import selective_scan, sparse
from difftest.engines.sglang.cpu import lora
from difftest.engines.sglang.cpu.quantised import NAMES
from difftest.observe.quantised import method_of


def substitutes(model: Any) -> list[str]:
    is_float32 = all(p.dtype == torch.float32 for p in model.parameters() if p.is_floating_point())
    return list(dict.fromkeys(name for module in all_modules(model) for name in _names(module, is_float32)))


def _names(module: Any, is_float32: bool) -> Iterator[str]:
    if isinstance(module, RadixAttention) and "torch_native" in attention_backends():
        yield "paged attention"
    if isinstance(module, RadixLinearAttention) and is_float32:
        yield "float32 linear-attention prefill (16-bit on a GPU)"
    if hasattr(module, "index_topk") or getattr(module, "is_qsa", False):
        yield sparse.NAME
    if type(module).__module__.endswith(".mamba1"):
        yield selective_scan.NAME
    if lora.is_substituted(module):
        yield lora.NAME
    if getattr(module, "swiglu_limit", None) is not None and _calls(module, "silu_and_mul_clamp"):
        yield "clamped SwiGLU"
    method = method_of(module)
    if isinstance(method, UnquantizedFusedMoEMethod) or _calls(module, "fused_moe"):
        yield "expert matmuls"
    if name := NAMES.get(type(method).__name__):
        yield name


def _calls(module: Any, kernel: str) -> bool:
    """Return whether a model file's class names a kernel itself, instead of using one of SGLang's layers."""
    methods = (inspect.unwrap(getattr(type(module), name)) for name in ("__init__", "forward"))
    return any(inspect.isfunction(method) and kernel in method.__code__.co_names for method in methods)
