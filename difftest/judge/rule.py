"""The rule that separates faults from rounding. docs/how-it-works.md explains it and its constants."""

from __future__ import annotations

import math
import statistics
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from difftest.trace.replay import Series

T = TypeVar("T")

EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

RMS_RATIO, TOKEN_RATIO = 3.0, 5.0
"""For 16-bit dtypes: the limits on the ratio of the engine's error to the rounding baseline."""
OUTPUT_FLOOR, INPUT_FLOOR = 0.5, 0.25
"""The least rounding noise that is assumed, in epsilons, since a fused kernel rounds in different places."""
RMS_ERROR, TOKEN_ERROR = 3e-5, 1e-4
"""For float32: the limits on the error itself."""
GAIN_SHARE, GAIN_RATIO = 0.5, 3.0
"""For quantised kernels: the limits on a gain error, as multiples of the baseline and of the noise's own gains."""
GAIN_ROWS = 3
"""The fewest rows whose median gain is tested. One row's can be as large as its whole rounding error."""
GROSS_ERROR = 0.5
"""The limit that `gross` puts on the median token. Eight-bit floats round each value by up to 6%."""
ROTARY_POSITIONS = 1000
"""For float32: the position beyond which the limits grow, as the rounding of a rotary angle does."""


@dataclass(frozen=True)
class Score:
    """The result of applying the rule to one series."""

    rms: float
    token: float
    """The worst token's error. Like `rms`, it is a share of its limit, so anything above 1 diverges."""
    first: int | None
    """The index of the first row that shows the divergence. None if there is none."""
    size: str
    """A description of the error from row `first` on."""
    finite: bool
    wrong: frozenset[int] = frozenset()
    """The indices of the rows that are past the limit."""

    @property
    def share(self) -> float:
        return max(self.rms, self.token)


def score(series: Series, dtype: str, *, excused: Collection[int] = (), quiet: Collection[int] = ()) -> Score:
    """Score a series against the limits for `dtype`.

    Rows at `excused` positions are left out. At `quiet` positions the rounding baseline is itself wrong, so its noise
    counts as zero.
    """
    rows = rows_without(series, excused)
    errors = at(series.error, rows)
    if not rows:
        return Score(0.0, 0.0, None, "", True)
    exact = dtype == "float32" and not series.gain  # a quantised cache has noise in any dtype
    if exact:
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
        limits = [TOKEN_ERROR if exact else TOKEN_RATIO * max(series.peak_noise[r], floor) for r in rows]
        tokens = [max(share, series.peak[row] / limit) for share, row, limit in zip(tokens, rows, limits, strict=True)]

    if not all(map(math.isfinite, errors)):
        first = next(index for index, share in enumerate(tokens) if not share <= 1)
        return Score(math.inf, math.inf, rows[first], "NaN or infinite", False, _beyond(rows, tokens))
    if rms(typical) <= 1 and max(tokens) <= 1:
        gain = _gain(series, rows_without(series, {*excused, *quiet}) if series.gain else (), dtype)
        return replace(gain, rms=max(rms(typical), gain.rms), token=max(tokens))
    # A small error on every row is reported from its start, even if only a later row fails the per-token test.
    first = next((index for index, share in enumerate(tokens) if share > 1), len(tokens))
    shares = tokens
    if first and rms(typical[:first]) > 1:
        shares, first = typical, next(index for index, share in enumerate(typical) if share > 1)
    worst = max(errors[first:])
    size = f"off by up to {worst:.2g}"
    if exact and worst <= TOKEN_ERROR:
        size += f", where float32 rounding averages below {RMS_ERROR:g}"
    elif exact:
        size += f", where float32 rounding stays below {TOKEN_ERROR:g}"
    else:
        size += f", {max(typical[first:]) * RMS_RATIO:.0f}x rounding noise"
    if series.peak and typical[first] <= 1:
        size = f"off in a few entries, by up to {max(series.peak[row] for row in rows[first:]):.2g} of the largest"
    return Score(rms(typical), max(tokens), rows[first], size, True, _beyond(rows, shares))


def _gain(series: Series, rows: Sequence[int], dtype: str) -> Score:
    """Score the error along the reference's direction, which quantising leaves nearly untouched.

    Rounding errors point every way, so little of their norm lies along the signal, whereas all of a wrong scale's does.
    Each step is tested on its median row, and the steps of a few rows together. A kernel may round less than the
    noise pass, so the engine may agree with either that pass or float32.
    """
    everything, rows = rows, [row for row in rows if not math.isnan(series.gain[row])]
    if len(rows) < GAIN_ROWS:
        return Score(0.0, 0.0, None, "", True)
    base, centre = rms(at(series.noise, rows)), statistics.median(at(series.gain_noise, rows))
    spread = rms([series.gain_noise[row] - centre for row in rows])
    least = max(GAIN_RATIO * spread, RMS_RATIO * OUTPUT_FLOOR * EPSILON[dtype])
    sizes, groups = Counter(at(series.steps, everything)), dict[int | None, list[int]]()
    for row in everything:
        groups.setdefault(series.steps[row] if sizes[series.steps[row]] > GAIN_ROWS else None, []).append(row)
    scores = []
    for group in groups.values():
        if len(known := [row for row in group if not math.isnan(series.gain[row])]) >= GAIN_ROWS:
            gain = statistics.median(at(series.gain, known))
            error = min(abs(gain), abs(statistics.median(series.gain[row] - series.gain_noise[row] for row in known)))
            scores.append((error / max(least, base * max(GAIN_SHARE, len(known) ** -0.5)), gain, group))
    worst, beyond = max((share for share, *_ in scores), default=0.0), [score for score in scores if score[0] > 1]
    if not beyond:
        return Score(worst, 0.0, None, "", True)
    _, gain, group = beyond[0]
    size = f"{abs(gain):.1%} too {'large' if gain > 0 else 'small'}, which quantising does not explain"
    return Score(worst, 0.0, group[0], size, True, frozenset(row for *_, group in beyond for row in group))


def gross(series: Series) -> Score:
    """Check only that the output is roughly right, for outputs with rounding that the replay does not model."""
    finite = all(map(math.isfinite, series.error))
    typical = statistics.median(series.error) if finite else math.inf
    wrong = frozenset(
        row for row, error in enumerate(series.error) if typical > GROSS_ERROR and not error <= GROSS_ERROR
    )
    size = f"off by {typical:.2g}, far more than quantising explains" if finite else "NaN or infinite"
    return Score(0.0, 0.0, min(wrong, default=None), size, finite, wrong)


def rows_without(series: Series, positions: Collection[int]) -> Sequence[int]:
    """Return the indices of the rows that are not at `positions`."""
    if not positions:
        return range(len(series.positions))
    return array("i", [row for row, position in enumerate(series.positions) if position not in positions])


def at(values: Sequence[T], rows: Sequence[int]) -> Sequence[T]:
    """Return the values at `rows`. The rows must be strictly ascending, so equal lengths mean that all are selected."""
    return values if len(rows) == len(values) else [values[row] for row in rows]


def _beyond(rows: Sequence[int], shares: list[float]) -> frozenset[int]:
    return frozenset(row for row, share in zip(rows, shares, strict=True) if not share <= 1)


def coarser(first: str, second: str) -> str:
    """Return the dtype with the larger epsilon. If `second` is not in `EPSILON`, return `first`."""
    return second if EPSILON.get(second, 0.0) > EPSILON[first] else first


def rms(values: Collection[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
