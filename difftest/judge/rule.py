"""Fault or rounding? docs/how-it-works.md has the rule and the evidence for its constants."""

from __future__ import annotations

import math
import statistics
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from difftest.trace.replay import Series

T = TypeVar("T")

EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

RMS_RATIO, TOKEN_RATIO = 3.0, 5.0
"""16-bit dtypes: limits on the engine's error over what rounding gives the reference."""
OUTPUT_FLOOR, INPUT_FLOOR = 0.5, 0.25
"""In epsilons: rounding noise is never taken to be less, since a fused kernel rounds in other places."""
RMS_ERROR, TOKEN_ERROR = 3e-5, 1e-4
"""float32: limits on the error itself."""
GROSS_ERROR = 0.5
"""On the median token. Eight-bit floats round each value by up to 6%."""
ROTARY_POSITIONS = 1000
"""float32: a rotary angle's rounding grows with the position, and so do the limits beyond this one."""


@dataclass(frozen=True)
class Score:
    rms: float
    token: float
    """Both as a share of their limit, so that anything above 1 diverges."""
    first: int | None
    """The index of the first row that shows the divergence. None if there is none."""
    size: str
    """The error from that row on, in words."""
    finite: bool
    wrong: frozenset[int] = frozenset()
    """The indices of the rows that are past the limit."""

    @property
    def share(self) -> float:
        return max(self.rms, self.token)


def score(series: Series, dtype: str, *, excused: Collection[int] = (), quiet: Collection[int] = ()) -> Score:
    """Rows at `excused` positions are left out. At `quiet` ones the yardstick is itself off, and counts as no noise."""
    rows = rows_without(series, excused)
    errors = at(series.error, rows)
    if not rows:
        return Score(0.0, 0.0, None, "", True)
    if dtype == "float32":
        typical = [
            error / (RMS_ERROR * (position / ROTARY_POSITIONS) if position > ROTARY_POSITIONS else RMS_ERROR)
            for error, position in zip(errors, at(series.positions, rows), strict=True)
        ]
        tokens = [share * RMS_ERROR / TOKEN_ERROR for share in typical]
    else:
        noise = at(series.noise, rows)
        if quiet:
            noise = [0.0 if series.positions[row] in quiet else series.noise[row] for row in rows]
        base = max(rms(noise), (INPUT_FLOOR if series.side == "in" else OUTPUT_FLOOR) * EPSILON[dtype])
        typical = [error / (RMS_RATIO * base) for error in errors]
        tokens = [e / (TOKEN_RATIO * (base if base > own else own)) for e, own in zip(errors, noise, strict=True)]

    if series.peak:
        floor = max(rms(series.peak_noise), OUTPUT_FLOOR * EPSILON[dtype])
        limits = [TOKEN_ERROR if dtype == "float32" else TOKEN_RATIO * max(series.peak_noise[r], floor) for r in rows]
        tokens = [max(share, series.peak[row] / limit) for share, row, limit in zip(tokens, rows, limits, strict=True)]

    if not all(map(math.isfinite, errors)):
        first = next(index for index, share in enumerate(tokens) if not share <= 1)
        return Score(math.inf, math.inf, rows[first], "NaN or infinite", False, _beyond(rows, tokens))
    clean = Score(rms(typical), max(tokens), None, "", True)
    if clean.rms <= 1 and clean.token <= 1:
        return clean
    # An error that is everywhere a little too large starts at its first row, though a later one stands out first.
    first = next((index for index, share in enumerate(tokens) if share > 1), len(tokens))
    shares = tokens
    if first and rms(typical[:first]) > 1:
        shares, first = typical, next(index for index, share in enumerate(typical) if share > 1)
    size = f"off by up to {max(errors[first:]):.2g}"
    if dtype == "float32":
        size += f", where float32 rounding stays below {TOKEN_ERROR:g}"
    else:
        size += f", {max(typical[first:]) * RMS_RATIO:.0f}x rounding noise"
    if series.peak and typical[first] <= 1:
        size = f"off in a few entries, by up to {max(series.peak[row] for row in rows[first:]):.2g} of the largest"
    return Score(rms(typical), max(tokens), rows[first], size, True, _beyond(rows, shares))


def gross(series: Series) -> Score:
    """For an output that carries rounding which the replay does not model: is it the right quantity at all?"""
    finite = all(map(math.isfinite, series.error))
    typical = statistics.median(series.error) if finite else math.inf
    wrong = frozenset(
        row for row, error in enumerate(series.error) if typical > GROSS_ERROR and not error <= GROSS_ERROR
    )
    size = f"off by {typical:.2g}, far more than quantising explains" if finite else "NaN or infinite"
    return Score(0.0, 0.0, min(wrong, default=None), size, finite, wrong)


def rows_without(series: Series, positions: Collection[int]) -> Sequence[int]:
    if not positions:
        return range(len(series.positions))
    return array("i", [row for row, position in enumerate(series.positions) if position not in positions])


def at(values: Sequence[T], rows: Sequence[int]) -> Sequence[T]:
    """`rows` ascend, so as many as there are values are all of them."""
    return values if len(rows) == len(values) else [values[row] for row in rows]


def _beyond(rows: Sequence[int], shares: list[float]) -> frozenset[int]:
    return frozenset(row for row, share in zip(rows, shares, strict=True) if not share <= 1)


def coarser(first: str, second: str) -> str:
    return second if EPSILON.get(second, 0.0) > EPSILON[first] else first


def rms(values: Collection[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
