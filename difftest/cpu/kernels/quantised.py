"""Dequantise weights, so that an ordinary matmul can substitute for a quantised one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear

from difftest.checkpoint.rounding import quantised
from difftest.errors import CouldNotTest
from difftest.trace.rounding import Rounding

FP8_NAME = "FP8 matmuls"
INT8_NAME = "INT8 matmuls"
FP4_NAME = "FP4 matmuls"
EXPERTS_NAME = "quantised expert matmuls"
INTEGER_NAME = "packed-integer matmuls"


def refusal(method: str) -> CouldNotTest:
    """Return the error for a quantisation method that has no substitute."""
    return CouldNotTest(
        f"difftest has no CPU matmul for {method}. docs/quantisation.md lists those that it has. Run this on a GPU."
    )


def matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Multiply as Marlin does: round the weight to the activations' dtype, and do not quantise the activations."""
    return linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def scaled_matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Multiply as a kernel that quantises both operands does: exact products, summed in float32 and rounded once."""
    return linear(x, weight, None if bias is None else bias.float()).to(dtype)


def integer_weight(layer: Any, bits: int, has_zero_point: bool, has_g_idx: bool) -> torch.Tensor:
    """Return a compressed-tensors layer's weight as float32 [out, in]. Both engines use these parameter names."""
    zero_point = layer.weight_zero_point.data if has_zero_point else None
    column_groups = layer.weight_g_idx.data if has_g_idx else None
    return from_packed_integers(layer.weight_packed.data, layer.weight_scale.data, bits, zero_point, column_groups)


def from_packed_integers(
    packed: torch.Tensor,
    scale: torch.Tensor,
    bits: int,
    zero_point: torch.Tensor | None = None,
    column_groups: torch.Tensor | None = None,
) -> torch.Tensor:
    """Dequantise compressed-tensors' packed integers to float32 [out, in].

    `packed` is int32 [out, in * bits / 32] and `scale` is [out, groups]. `zero_point` is packed along the output axis
    instead. `column_groups` [in] gives each column's group, if the groups are not contiguous.
    """
    if 32 % bits:
        raise refusal(f"{bits}-bit weights")
    codes = _unpack(packed, bits)
    if column_groups is None:
        column_groups = torch.arange(codes.shape[1]) // (codes.shape[1] // scale.shape[1])
    groups = column_groups.long()
    zero = 1 << (bits - 1) if zero_point is None else _unpack(zero_point.T, bits).T[: len(codes), groups]
    return (codes - zero) * scale.float()[:, groups]


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((packed[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def from_fp8(
    weight: torch.Tensor, scale: torch.Tensor, shard_widths: Sequence[int], block: Sequence[int] | None = None
) -> torch.Tensor:
    """Dequantise FP8 [out, in] to float32. `scale` is per block, per row, per fused shard or per tensor."""
    rows, columns = weight.shape
    scale = scale.float()
    if block is not None:
        return weight.float() * scale[torch.arange(rows) // block[0]][:, torch.arange(columns) // block[1]]
    if scale.numel() == len(shard_widths):
        scale = scale.flatten().repeat_interleave(torch.tensor(shard_widths))
    return weight.float() * scale.reshape(-1, 1)


def from_awq(packed: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> torch.Tensor:
    """Dequantise AWQ's 4-bit integers to float32 [out, in]. A word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7.

    `packed` is int32 [in, out / 8], `scale` is [groups, out] and `zero_point` is int32 [groups, out / 8].
    """
    codes, zeros = (_unpack(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1) for words in (packed, zero_point))
    groups = torch.arange(len(codes)) // (len(codes) // len(scale))
    return ((codes - zeros[groups]) * scale.float()[groups]).T


def from_fp4(packed: torch.Tensor, scale: torch.Tensor, factor: torch.Tensor | float = 1.0) -> torch.Tensor:
    """Dequantise MXFP4 or NVFP4 to float32 [out, in].

    `packed` is uint8 [out, in / 2]. `scale` is [out, groups]: biased exponents in uint8, or FP8 numbers.
    """
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1) / 2
    values = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1)) * (1 - 2 * (codes >> 3))
    scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    return values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1) * factor


def to_fp8(x: torch.Tensor, rounding: Rounding, scale: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise with one scale for the tensor or for each row, and return the FP8 values and the scales."""
    codes, scales = quantised(x, rounding, scale)
    return codes.to(torch.float8_e4m3fn), scales
