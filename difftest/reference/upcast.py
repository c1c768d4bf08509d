"""Linear layers in 16 bits, at the speed of float32, on a CPU that has no instructions for them.

Such a CPU also sums the products in float32 and rounds once, but converts each operand many times over. So this
changes the order of the sum and nothing else, and is three to eight times faster.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from difftest.observe.wrapping import wrapped

_LEAST_ROWS = 8
"""With fewer, converting the weight takes longer than it saves."""
_BLOCK = 1 << 20
"""So many of a weight's elements are converted at a time, and so many outputs are held in float32."""
_NATIVE = {torch.bfloat16: "_is_avx512_bf16_supported", torch.float16: "_is_amx_fp16_supported"}


def widened(model: Any) -> AbstractContextManager[None]:
    """Around a forward pass."""
    if model.dtype not in _NATIVE or getattr(torch.cpu, _NATIVE[model.dtype], lambda: True)():
        return nullcontext()
    return wrapped(torch.nn.functional, "linear", linear)


def linear(original: Callable[..., torch.Tensor], /, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    operands = (input, weight) if bias is None else (input, weight, bias)
    plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == input.dtype for t in operands)
    if not plain or input.dtype not in _NATIVE or weight.ndim != 2 or input.numel() < _LEAST_ROWS * weight.shape[1]:
        return original(input, weight, bias)
    if has_torch_function(operands):  # whatever watches the model's operations sees this as the one that it was
        return handle_torch_function(wraps(original)(partial(linear, original)), operands, input, weight, bias)
    wide, output = input.float(), input.new_empty((*input.shape[:-1], len(weight)))
    step = max(256, _BLOCK // max(1, weight.shape[1], input.shape[:-1].numel()))
    for columns in (slice(start, start + step) for start in range(0, len(weight), step)):
        output[..., columns] = original(wide, weight[columns].float(), None if bias is None else bias[columns].float())
    return output
