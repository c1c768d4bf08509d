"""The estimators of a trainer/inference mismatch, the worst tokens, and the gap by position, for `measures`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from difftest.trace.rollouts import Rollout, Rollouts

_PERCENTILES = {"min": 0, "p0.1": 0.1, "p1": 1, "p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}
_BANDS = ((0.8, 1.2), (0.5, 2.0))
"""The usual clipping range of PPO, and the usual bounds of truncated or masked importance sampling."""
_LARGEST_LOG_RATIO = 50.0
_BINS, _WORST, _BEFORE, _AFTER = 60, 10, 12, 3

Side = Callable[[Rollout], Sequence[float]]


@dataclass(frozen=True)
class Ratios:
    """The logarithm of the importance ratio, for each token under the loss mask at which both sides have a value."""

    values: np.ndarray
    rollout: np.ndarray
    at: np.ndarray

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], target: Side, behaviour: Side) -> Ratios:
        """`behaviour` is the side that stands for the sampler, and so is the ratio's denominator."""
        parts = []
        for number, rollout in enumerate(rollouts):
            values = np.asarray(target(rollout), float) - np.asarray(behaviour(rollout), float)
            at = np.flatnonzero(np.asarray(rollout.mask, bool) & ~np.isnan(values))
            parts.append((values[at].clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO), np.full(len(at), number), at))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def k3(self) -> float:
        return float((np.expm1(self.values) - self.values).mean()) if len(self.values) else 0.0

    @property
    def mean_gap(self) -> float:
        return float(np.abs(self.values).mean()) if len(self.values) else 0.0

    def estimators(self) -> dict[str, Any]:
        if not len(self.values):
            return {"tokens": 0}
        ratios, sums = np.exp(self.values), np.bincount(self.rollout, self.values)[np.unique(self.rollout)]
        return {
            "tokens": len(ratios),
            "k3": _short(self.k3),
            "k1": _short(-self.values.mean()),
            "mean_gap": _short(self.mean_gap),
            "ratio": {name: _short(np.percentile(ratios, share), 6) for name, share in _PERCENTILES.items()},
            "outside": {f"{low:g}-{high:g}": _short(((ratios < low) | (ratios > high)).mean()) for low, high in _BANDS},
            "sequence_log_ratio": {"min": _short(sums.min()), "max": _short(sums.max())},
        }

    def by_position(self, width: int, bins: int) -> list[float | None]:
        """Return the mean absolute gap of each `width` positions of the completions."""
        counts = np.bincount(self.at // width, minlength=bins)
        sums = np.bincount(self.at // width, np.abs(self.values), minlength=bins)
        return [_short(total / count) if count else None for total, count in zip(sums, counts, strict=True)]


def by_position(rollouts: Sequence[Rollout], parts: dict[str, Ratios]) -> dict[str, Any]:
    longest = max(len(rollout.completion) for rollout in rollouts)
    width = -(-longest // _BINS)
    return {
        "bin": width,
        "mean_gap": {name: one.by_position(width, -(-longest // width)) for name, one in parts.items()},
    }


def worst_tokens(rollouts: Rollouts, ratios: Ratios, sides: dict[str, Side]) -> list[dict[str, Any]]:
    """Describe the tokens with the largest of `ratios`, each with its value on all `sides`."""
    found = []
    for index in np.argsort(-np.abs(ratios.values), kind="stable")[:_WORST]:
        rollout, at = rollouts.items[ratios.rollout[index]], int(ratios.at[index])
        values = {name: side(rollout)[at] for name, side in sides.items()}
        found.append(
            {"input": rollout.name, "position": len(rollout.prompt) + at, "id": rollout.completion[at]}
            | dict(zip(("before", "text", "after"), in_context(rollouts, rollout, at), strict=True))
            | {name: round(value, 4) for name, value in values.items() if np.isfinite(value)}
            | {"near_tie": at in rollout.near_ties}
        )
    return found


def in_context(rollouts: Rollouts, rollout: Rollout, at: int) -> tuple[str, str, str]:
    """Return the text before the completion's token `at`, its own, and the text after it."""
    ids, position = rollout.prompt + rollout.completion, len(rollout.prompt) + at

    def text(start: int, stop: int) -> str:
        return "".join(rollouts.token_text.get(str(token), f"<{token}>") for token in ids[max(0, start) : stop])

    return text(position - _BEFORE, position), text(position, position + 1), text(position + 1, position + 1 + _AFTER)


def _short(value: Any, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
