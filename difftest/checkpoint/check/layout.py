"""Compare one quantised weight's tensors with the scheme that the config gives it."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from difftest.checkpoint.check import wording
from difftest.checkpoint.safetensors_file import TensorHeader
from difftest.checkpoint.schemes import Scheme

Roles = dict[str, TensorHeader]

_CODES = {"packed": "weight_packed", "plain": "weight", "gptq": "qweight", "awq": "qweight", "fp4": "weight_packed"}


@dataclass(frozen=True)
class Problem:
    """A mismatch between a weight and its scheme. Weights with equal problems are reported together."""

    what: str
    key: str
    """The dotted key at fault, relative to the quantisation config."""
    implied: object = None
    """The value of ``key`` that the tensors would fit."""


def layout_problem(scheme: Scheme, roles: Roles, rows: int, columns: int) -> Problem | None:
    """Return the first mismatch between ``scheme`` and the tensors of a [rows, columns] weight, or None."""
    codes = _CODES[scheme.layout]
    scale = "scales" if codes == "qweight" else "weight_scale_inv" if "weight_scale_inv" in roles else "weight_scale"
    if codes not in roles:
        stored = " and ".join(f"`.{role}`" for role in sorted(roles))
        return Problem(
            f"are stored as {stored}, where the config calls for `.{codes}`", "format" if scheme.key else "quant_method"
        )
    required = [scale, "qzeros"] if codes == "qweight" else [scale]
    required += [] if scheme.symmetric else ["weight_zero_point"]
    if scale not in roles and "scale" in roles:
        return None  # a model-specific name for the scale
    if absent := [role for role in required if role not in roles]:
        key = f"{scheme.key}symmetric" if absent == ["weight_zero_point"] else "quant_method"
        return Problem(f"have no `.{absent[0]}`", key)
    return _codes(scheme, roles[codes], rows, columns) or _scales(scheme, roles[scale], rows, columns)


def _codes(scheme: Scheme, codes: TensorHeader, rows: int, columns: int) -> Problem | None:
    if scheme.layout == "plain":
        if codes.dtype.startswith("F8") if scheme.floating else codes.dtype == "I8":
            return None
        kind = "8-bit floats" if scheme.floating else "8-bit integers"
        key = f"{scheme.key}type" if scheme.key else "quant_method"
        return Problem(f"are {codes.dtype}, where the config calls for {kind}", key)

    def shape(layout: str, bits: int) -> tuple[int, int]:
        if layout == "awq":
            return columns, ceil(rows * bits / 32)
        if layout == "fp4":
            return rows, ceil(columns * bits / 8)
        words = ceil(columns * bits / 32)
        return (rows, words) if layout == "packed" else (words, rows)

    if codes.shape == shape(scheme.layout, scheme.bits):
        return None
    key = f"{scheme.key}num_bits" if scheme.key else "bits"
    if bits := next((bits for bits in range(1, 9) if codes.shape == shape(scheme.layout, bits)), None):
        return Problem(f"are packed with {bits} bits, and the config gives {scheme.bits}", key, bits)
    other = {"gptq": "awq", "awq": "gptq"}.get(scheme.layout)
    if other and codes.shape == shape(other, scheme.bits):
        return Problem(f"are packed as {other} packs them, and the config gives {scheme.layout}", "quant_method", other)
    wanted = wording.shape(shape(scheme.layout, scheme.bits))
    return Problem(f"are packed as {wording.shape(codes.shape)}, where {scheme.bits} bits give {wanted}", key)


def _scales(scheme: Scheme, scales: TensorHeader, rows: int, columns: int) -> Problem | None:
    found = scales.shape[::-1] if scheme.layout in ("gptq", "awq") else scales.shape
    if scheme.block in (None, (None, None)):
        # A fused projection may keep a scale for each of its parts.
        if scales.size <= 3 or (scheme.block is None and scales.size == rows):
            return None
        key = f"{scheme.key}strategy" if scheme.key else "weight_block_size"
        return Problem("have many scales each, and the config gives one for the whole tensor", key)
    high, wide = scheme.block or (None, None)
    wanted = (ceil(rows / (high or rows)), ceil(columns / (wide or columns)))
    if found == wanted or (wanted[1] == 1 and found == wanted[:1]):
        return None
    if high == 1 and len(found) == 2 and found[0] == rows and found[1] and columns % found[1] == 0:
        group = columns // found[1]
        configured = f"groups of {wide}" if wide else "one scale per row"
        return Problem(
            f"have scales for groups of {group}, and the config gives {configured}", f"{scheme.key}group_size", group
        )
    key = f"{scheme.key}strategy" if scheme.key else "group_size" if high == 1 else "weight_block_size"
    return Problem(f"have scales that do not cover blocks of {high or 'all rows'} by {wide or 'all columns'}", key)
