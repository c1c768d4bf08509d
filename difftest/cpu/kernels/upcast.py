"""Run 16-bit linear layers at the speed of float32 on a CPU that has no 16-bit matmul instructions.

On such a CPU torch also sums the products in float32 and rounds once, but it converts each operand many times.
Converting up front changes only the order of the sum, and is three to eight times faster.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

_MIN_ROWS = 8
"""With fewer input rows than this, converting the weight takes longer than it saves."""
_BLOCK = 1 << 20
"""The number of weight elements converted at a time, and of outputs held in float32."""
_NATIVE = {torch.bfloat16: "_is_avx512_bf16_supported", torch.float16: "_is_amx_fp16_supported"}
SLOW_DTYPES = {dtype for dtype, check in _NATIVE.items() if not getattr(torch.cpu, check, lambda: True)()}


def linear(original: Callable[..., torch.Tensor], /, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    """Compute `F.linear`, which is `original`."""
    operands = (input, weight) if bias is None else (input, weight, bias)
    if input.dtype not in SLOW_DTYPES or not all(_is_plain(operand, input.dtype) for operand in operands):
        return original(input, weight, bias)
    if weight.ndim != 2 or input.numel() < _MIN_ROWS * weight.shape[1]:
        return original(input, weight, bias)
    # A torch function mode, such as `RouterWatch`, must see one call of `linear` with the original operands.
    if has_torch_function((input,)):
        return handle_torch_function(wraps(original)(partial(linear, original)), (input,), input, weight, bias)
    weight, bias = weight.data, None if bias is None else bias.data
    wide, output = input.float(), input.new_empty((*input.shape[:-1], len(weight)))
    step = max(256, _BLOCK // max(1, weight.shape[1], input.shape[:-1].numel()))
    for columns in (slice(start, start + step) for start in range(0, len(weight), step)):
        output[..., columns] = original(wide, weight[columns].float(), None if bias is None else bias[columns].float())
    return output


def _is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Return whether this is an ordinary CPU tensor, or an engine's own kind of parameter around one."""
    values = tensor.data if isinstance(tensor, torch.nn.Parameter) else tensor
    return type(values) is torch.Tensor and values.is_cpu and values.dtype == dtype
