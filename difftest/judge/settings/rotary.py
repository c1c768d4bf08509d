"""Compare two rotary tables, allowing for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator

from difftest.judge import rule
from difftest.trace.settings import RotaryTable

ANGLE_ROUNDING = 2e-6
"""The relative rounding of an angle. Both sides compute frequencies in float32, but in different orders."""
VALUE_ROUNDING = 2e-6


def compare(ours: RotaryTable, theirs: RotaryTable, dtype: str) -> tuple[bool, tuple[str, str]]:
    """Return whether the tables agree, and a description of each that shows their simplest difference."""
    widths = [f"a width of {2 * len(table.cos[0])}" for table in (ours, theirs)]
    if widths[0] != widths[1]:
        return False, (widths[0], widths[1])
    # A table that is finer than the model's dtype may be rounded to it before use.
    rounding = max(rule.EPSILON[rule.coarser(dtype, theirs.dtype)], VALUE_ROUNDING)
    frequencies = [abs(math.atan2(sin, cos)) for cos, sin in zip(ours.cos[0], ours.sin[0], strict=True)]
    for position, reference, engine in _rows(ours, theirs):
        size = abs(reference[0])
        excess = [
            abs(a - b) / (size * (rounding + ANGLE_ROUNDING * position * frequency))
            for a, b, frequency in zip(reference, engine, frequencies, strict=True)
        ]
        if all(share <= 1 for share in excess):
            continue
        pair = max(range(len(excess)), key=lambda index: excess[index] if excess[index] >= 0 else math.inf)
        sizes = [sum(map(abs, row)) / len(row) for row in (reference, engine)]
        if abs(sizes[0] - sizes[1]) > rounding * size:
            return False, (f"a magnitude of {sizes[0]:.5g}", f"a magnitude of {sizes[1]:.5g}")
        values = [f"(cos, sin) = ({row[pair].real:.6g}, {row[pair].imag:.6g})" for row in (reference, engine)]
        return False, (f"{values[0]} for pair {pair} at position {position}", values[1])
    return True, (f"{widths[0]}, to position {ours.positions[-1]}", f"{widths[1]}, to position {theirs.positions[-1]}")


def distance(ours: RotaryTable, theirs: RotaryTable, length: int) -> float:
    """Return the largest RMS difference of a row among the first `length` positions."""
    if len(ours.cos[0]) != len(theirs.cos[0]):
        return 1.0
    rows = [(a, b) for position, a, b in _rows(ours, theirs) if position < length]
    return max((rule.rms([abs(x - y) for x, y in zip(a, b, strict=True)]) for a, b in rows), default=0.0)


def _rows(ours: RotaryTable, theirs: RotaryTable) -> Iterator[tuple[int, list[complex], list[complex]]]:
    """Yield (position, reference's row, engine's row). Both share positions, but the engine's table may end sooner."""
    for row, position in enumerate(theirs.positions[: len(ours.positions)]):
        yield position, [*map(complex, ours.cos[row], ours.sin[row])], [*map(complex, theirs.cos[row], theirs.sin[row])]
