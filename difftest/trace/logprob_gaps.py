"""Decide whether two lists of a rollout's log-probabilities differ by more than rounding gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from difftest.trace.rollouts import Rollout, Scores

RATIO = 2.5
"""The limit on the typical gap, as a multiple of the reference's rounding. Two rounded runs differ by about 1.4."""
FLOOR = {"float32": 1e-4, "float16": 5e-4, "bfloat16": 4e-3}
"""The least typical gap that rounding is assumed to give, in nats."""
_TRIMMED = 0.1
"""The share of the largest gaps that the typical gap leaves out, so that expert flips do not move it."""
_TOKEN_OVER_TYPICAL, _TOKEN_OVER_WORST = 25.0, 4.0
_BIAS = 0.75
"""The limit on the median of the signed gaps, as a multiple of the typical rounding. Rounding has no direction."""
_PARTS, _LEAST_IN_A_PART = 10, 8
_FLIP = 4.0
"""The gap, in nats, that is excused where rounding can flip an expert."""


@dataclass(frozen=True)
class Gaps:
    """The tokens of a rollout that can be compared. Each array has one value for each of them."""

    at: np.ndarray
    """Its index in the completion."""
    gap: np.ndarray
    noise: np.ndarray
    """The gap that rounding alone gives."""
    near_tie: np.ndarray
    sign: np.ndarray
    part: np.ndarray
    """The tenth of the completion that it is in."""

    @classmethod
    def of(cls, rollout: Rollout, scores: Scores, values: Sequence[float], against: Sequence[float]) -> Gaps:
        """Compare the tokens under the loss mask. Either side's missing value is an infinite gap."""
        ours, reference = np.asarray(values, float), np.asarray(scores.reference, float)
        at = np.flatnonzero(np.asarray(rollout.mask, bool) & ~np.isnan(reference))
        signed = ours - np.asarray(against, float)
        gap = np.abs(signed) - np.asarray(scores.slack) - _stored_precision(ours)
        noise = np.abs(np.asarray(scores.rounded, float) - reference)
        near_tie = np.isin(at + scores.formula.row, rollout.near_ties)
        gap, sign = np.nan_to_num(gap[at], nan=np.inf, posinf=np.inf).clip(0), np.where(signed[at] < 0, -1, 1)
        return cls(at, gap, np.nan_to_num(noise[at]), near_tie, sign, np.arange(len(at)) * _PARTS // max(1, len(at)))

    @classmethod
    def joined(cls, parts: Sequence[Gaps]) -> Gaps:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def where(self, keep: np.ndarray) -> Gaps:
        return Gaps(*(values[keep] for values in vars(self).values()))


@dataclass(frozen=True)
class Limits:
    """What rounding gives over a set of rollouts."""

    typical: float
    token: float
    """The largest gap that one token may have."""

    @classmethod
    def of(cls, gaps: Gaps, dtype: str, temperature: float = 1.0) -> Limits:
        usual = max(typical(gaps.noise), FLOOR[dtype] / min(temperature, 1.0))
        return cls(
            usual, max(_TOKEN_OVER_TYPICAL * usual, _TOKEN_OVER_WORST * gaps.noise[~gaps.near_tie].max(initial=0))
        )

    def share(self, gaps: Gaps) -> float:
        """Return the largest share of a limit: of the typical gap, of that in each part, and of the bias."""
        shares, usual = [self._of_typical(gaps, 3)], gaps.where(~gaps.near_tie & ~self.outliers(gaps))
        parts = (usual.where(usual.part == part) for part in range(_PARTS))
        shares += [self._of_typical(part, 6) for part in parts if len(part.gap) >= _LEAST_IN_A_PART]
        if count := len(usual.gap):
            limit = (_BIAS + 10 / math.sqrt(count)) * max(self.typical, typical(usual.noise))
            shares.append(abs(float(np.median(usual.sign * usual.gap))) / limit)
        return max(shares)

    def _of_typical(self, gaps: Gaps, room: float) -> float:
        """Return the typical gap as a share of its limit, which `room` widens for few tokens."""
        limit = RATIO * (1 + room / math.sqrt(max(1, len(gaps.gap))))
        return typical(gaps.gap) / (limit * max(self.typical, typical(gaps.noise)))

    def outliers(self, gaps: Gaps) -> np.ndarray:
        """Return a mask of the tokens whose gap is too large on its own."""
        return gaps.gap > np.where(gaps.near_tie, max(self.token, _FLIP), self.token)

    def agree(self, gaps: Gaps) -> bool:
        return self.share(gaps) <= 1 and not self.outliers(gaps).any()


def typical(gaps: np.ndarray) -> float:
    """Return the mean of all but the largest gaps."""
    return float(np.sort(gaps)[: len(gaps) - round(len(gaps) * _TRIMMED)].mean()) if len(gaps) else 0.0


def _stored_precision(values: np.ndarray) -> np.ndarray | float:
    """Return how far the values may have been rounded to be stored: to a 16-bit dtype, or to a few decimals."""
    known = values[np.isfinite(values) & (values != 0)]
    if len(set(known)) < 4:  # too few to tell from chance
        return 0.0
    mantissas = np.frexp(known)[0]
    for bits in (8, 11):
        if not (np.ldexp(mantissas, bits) % 1).any():
            return np.ldexp(np.abs(values), -bits)
    return next((0.5 * 10.0**-n for n in range(2, 5) if np.array_equal(known.round(n), known)), 0.0)
