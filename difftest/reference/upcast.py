"""Run 16-bit linear layers at the speed of float32 on a CPU that has no 16-bit matmul instructions.

On such a CPU torch also sums the products in float32 and rounds once, but it converts each operand many times.
Converting up front changes only the order of the sum, and is three to eight times faster.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from difftest.observe.wrapping import wrapped

_MIN_ROWS = 8
"""With fewer input rows than this, converting the weight takes longer than it saves."""
_BLOCK = 1 << 20
"""The number of weight elements converted at a time, and of outputs held in float32."""
_NATIVE = {torch.bfloat16: "_is_avx512_bf16_supported", torch.float16: "_is_amx_fp16_supported"}


def upcasting(model: Any) -> AbstractContextManager[None]:
    """Return a context for a forward pass, which patches `F.linear` if the CPU lacks support for the model's dtype."""
    if model.dtype not in _NATIVE or getattr(torch.cpu, _NATIVE[model.dtype], lambda: True)():
        return nullcontext()
    return wrapped(torch.nn.functional, "linear", linear)


def linear(original: Callable[..., torch.Tensor], /, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    operands = (input, weight) if bias is None else (input, weight, bias)
    plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == input.dtype for t in operands)
    if not plain or input.dtype not in _NATIVE or weight.ndim != 2 or input.numel() < _MIN_ROWS * weight.shape[1]:
        return original(input, weight, bias)
    # A torch function mode, such as `RouterWatch`, must see one call of `linear` with the original operands.
    if has_torch_function(operands):
        return handle_torch_function(wraps(original)(partial(linear, original)), operands, input, weight, bias)
    wide, output = input.float(), input.new_empty((*input.shape[:-1], len(weight)))
    step = max(256, _BLOCK // max(1, weight.shape[1], input.shape[:-1].numel()))
    for columns in (slice(start, start + step) for start in range(0, len(weight), step)):
        output[..., columns] = original(wide, weight[columns].float(), None if bias is None else bias[columns].float())
    return output
