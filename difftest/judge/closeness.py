"""End-to-end figures: how far the engine is from the reference running alone, and how far rounding alone gets."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any

from difftest.judge.evidence import Evidence
from difftest.trace.replay import Agreement, Closeness


def figures(evidence: Evidence) -> dict[str, Any]:
    """Return the figures for the engine and for the rounding baseline, as stored in ``measures``."""
    agreements = evidence.replay.agreements
    drift = [error for agreement in agreements for error in agreement.drift.values()]
    return {
        "engine": _figures(evidence, lambda agreement: agreement.engine),
        "rounding": _figures(evidence, lambda agreement: agreement.rounding),
        "largest_layer_error": max(drift, key=_nan_is_largest, default=None),
    }


def in_decode(evidence: Evidence) -> tuple[float, float] | None:
    """Return the mean KL and top-1 agreement over the decode steps, or None if there are none."""
    rows = [
        (kl, same_top)
        for a in evidence.replay.agreements
        for position, kl, same_top in zip(a.positions, a.engine.kl, a.engine.same_top, strict=True)
        if evidence.phase(a.input, position) == "decode"
    ]
    return (statistics.fmean(row[0] for row in rows), statistics.fmean(row[1] for row in rows)) if rows else None


def in_words(measured: dict[str, Any]) -> str:
    """Format the result of `figures` as a note."""

    def words(side: dict[str, Any]) -> str:
        text = f"KL {side['kl']:.2g}; top-1 {side['top1']:.1%}"
        if gap := side["log_probability_gap"]:
            text = "log-probability gap mean {mean:.2g}, p99 {p99:.2g}, largest {largest:.2g}; ".format(**gap) + text
        return text if side["flipped_experts"] is None else f"{text}; flipped experts {side['flipped_experts']:.1%}"

    alone = f" Rounding alone: {words(measured['rounding'])}." if measured["rounding"]["kl"] else ""
    return f"Against the reference in float32: {words(measured['engine'])}.{alone}"


def _figures(evidence: Evidence, side: Callable[[Agreement], Closeness]) -> dict[str, Any]:
    agreements = evidence.replay.agreements
    gaps = sorted(_chosen_gaps(evidence, side), key=_nan_is_largest)
    choices = sum(agreement.choices for agreement in agreements)
    summary = gaps and {
        "mean": statistics.fmean(gaps),
        "p99": gaps[math.ceil(0.99 * len(gaps)) - 1],
        "largest": gaps[-1],
    }
    return {
        "log_probability_gap": summary or None,
        "kl": statistics.fmean(value for agreement in agreements for value in side(agreement).kl),
        "top1": statistics.fmean(value for agreement in agreements for value in side(agreement).same_top),
        "top5": statistics.fmean(value for agreement in agreements for value in side(agreement).in_top_five),
        "flipped_experts": sum(side(agreement).flips for agreement in agreements) / choices if choices else None,
    }


def _chosen_gaps(evidence: Evidence, side: Callable[[Agreement], Closeness]) -> list[float]:
    """Return the log-probability gaps of the tokens forced through decode, or of the prompts if there are none.

    Inputs that difftest derived from the case's inputs are excluded.
    """
    own = [(a, planned) for a in evidence.replay.agreements if not (planned := evidence.input(a.input)).derived]
    decodes = any(planned.decode_ids for _, planned in own)
    return [
        abs(theirs - ours)
        for agreement, planned in own
        for position, theirs, ours in zip(
            agreement.positions, side(agreement).log_probability, agreement.log_probability, strict=True
        )
        if (len(planned.ids) - 1 if decodes else 0) <= position < len(planned.all_ids) - 1
    ]


def _nan_is_largest(value: float) -> float:
    return math.inf if math.isnan(value) else value
