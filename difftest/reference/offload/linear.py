"""`F.linear` for a dtype that the CPU lacks, with the same arithmetic whether or not the weight is offloaded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from difftest.cpu.kernels import upcast
from difftest.reference.offload.tensor import OffloadedTensor, slice_rows


def linear(original: Callable[..., torch.Tensor], /, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    if not (isinstance(weight, OffloadedTensor) and weight.is_cpu and weight.ndim == 2):
        return upcast.linear(original, input, weight, bias)
    # A torch function mode must see one call of `linear` with the original operands.
    if has_torch_function((input,)):
        return handle_torch_function(wraps(original)(partial(linear, original)), (input,), input, weight, bias)
    bias = bias.read() if isinstance(bias, OffloadedTensor) else bias

    def times(rows: Any, added: torch.Tensor | None) -> torch.Tensor:
        with rows.borrowed() as values:
            return upcast.linear(original, input, values, added)

    if (step := slice_rows(weight)) >= len(weight) or not weight.is_contiguous():
        return times(weight, bias)
    output = input.new_empty((*input.shape[:-1], len(weight)))
    for columns in (slice(start, start + step) for start in range(0, len(weight), step)):
        output[..., columns] = times(weight[columns], None if bias is None else bias[columns])
    return output
