"""The arithmetic of quantising. The reference's noise pass and the CPU route's kernels share it."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from difftest.trace.rounding import Format, Rounding

DTYPES: dict[Format, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
FORMATS = {dtype: name for name, dtype in DTYPES.items()}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0, "e2m1": 6.0}
_LEAST_SCALE = 1e-12

Scale = torch.Tensor | float | None


def rounded(values: torch.Tensor, rounding: Rounding, scale: Scale = None, zero: Scale = None) -> torch.Tensor:
    """Quantise and dequantise `values` [..., columns], and return float32 of the same shape.

    `scale` and `zero` are the static ones, which must broadcast to `values`. Without them they are computed.
    """
    if not values.numel():
        return values.float()
    codes, scales = quantised(values, rounding, scale, zero)
    return codes * scales


def quantised(
    values: torch.Tensor, rounding: Rounding, scale: Scale = None, zero: Scale = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 codes, with any zero point taken off, and scales that broadcast to them."""
    values, largest = values.float(), LARGEST[rounding.format]
    if scale is not None and not rounding.columns:
        scales = torch.as_tensor(scale, device=values.device).float()
    elif rounding.symmetric:
        scales = (_largest(values.abs(), rounding) / largest).clamp(min=_LEAST_SCALE)
        if rounding.power_of_two:
            scales = scales.log2().ceil().exp2()
        elif scale is not None:
            scales = (nearest(scales / scale, "e4m3") * scale).clamp(min=_LEAST_SCALE)
    else:
        low = -_largest(-values, rounding)
        scales = ((_largest(values, rounding) - low) / (2 * largest + 1)).clamp(min=_LEAST_SCALE)
        zero = (-largest - 1 - low / scales).round()
    if zero is None:
        return nearest(values / scales, rounding.format), scales
    return nearest(values / scales + zero, rounding.format) - zero, scales


def nearest(values: torch.Tensor, form: Format) -> torch.Tensor:
    """Round to the nearest value of a format, with ties to even. Values beyond its range saturate."""
    if form == "int8":
        return values.round().clamp(-128, 127)
    values = values.clamp(-LARGEST[form], LARGEST[form])
    if form == "e2m1":
        step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
        return (values / step).round() * step
    return values.to(DTYPES[form]).float()


def _largest(values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """Return the largest value of each block, in a shape that broadcasts to `values`."""
    if not rounding.columns:
        return values.amax(-1, keepdim=True) if rounding.rows else values.amax()
    table = values.reshape(-1, values.shape[-1])
    (rows, columns), high, wide = table.shape, rounding.rows or len(table), rounding.columns
    blocks = pad(table, (0, -columns % wide, 0, -rows % high), value=-torch.inf)
    largest = blocks.unflatten(1, (-1, wide)).unflatten(0, (-1, high)).amax((1, 3))
    return largest.repeat_interleave(high, 0).repeat_interleave(wide, 1)[:rows, :columns].reshape(values.shape)
