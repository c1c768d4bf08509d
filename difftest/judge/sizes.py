"""Measure how large a divergence is and how far it extends, so that the gate can tell when a known one grows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from difftest.findings import Size
from difftest.judge import rule
from difftest.judge.evidence import Evidence
from difftest.judge.rule import Score
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import Series

_LARGEST = 1e30
"""Stands for infinity, which JSON lacks."""


def of_series(evidence: Evidence, scored: Iterable[tuple[Series, Score]]) -> dict[str, Size]:
    """Return one tensor's error on the inputs that each effort adds. Efforts whose inputs all agree are left out."""
    by_effort: dict[str, list[tuple[Series, Score]]] = {}
    for series, score in scored:
        by_effort.setdefault(evidence.input(series.input).effort, []).append((series, score))
    return {effort: _size(items) for effort, items in by_effort.items() if any(s.first is not None for _, s in items)}


def of_ids(planned: PlannedInput, ids: Sequence[int]) -> dict[str, Size]:
    """Return the size of a difference in token ids: the share of the ids that were inserted, dropped or replaced."""
    edits = SequenceMatcher(a=planned.ids, b=ids).get_opcodes()
    wrong = sum(max(a_end - a, b_end - b) for kind, a, a_end, b, b_end in edits if kind != "equal")
    share = _rounded(wrong / max(1, len(planned.ids)))
    return {planned.effort: Size(worst=share, rms=share, wrong=wrong, tokens=len(planned.ids))}


def of_figure(figure: float) -> dict[str, Size]:
    """Return the size of an end-to-end figure, such as a mean KL divergence. It covers the inputs of `quick`."""
    return {"quick": Size(worst=_rounded(figure), rms=_rounded(figure))}


def larger(first: dict[str, Size], second: dict[str, Size]) -> dict[str, Size]:
    """Return the sizes of `first`, each with the larger error of the two, and those that only `second` has."""
    both = {
        effort: replace(size, worst=max(size.worst, other.worst), rms=max(size.rms, other.rms))
        for effort, size in first.items()
        if (other := second.get(effort))
    }
    return second | first | both


def _size(items: list[tuple[Series, Score]]) -> Size:
    # Only the wrong rows count. The others include a router's excused near ties, whose errors are large and vary.
    wrong = [series.error[row] for series, score in items for row in _wrong_rows(series, score)]
    finite = [error for error in wrong if math.isfinite(error)] or [0.0]
    tokens = sum(len(series.error) for series, _ in items)
    return Size(
        worst=_rounded(max(finite)),
        rms=_rounded(rule.rms(finite) * math.sqrt(len(finite) / tokens)),
        wrong=len(wrong),
        tokens=tokens,
        over_limit=_rounded(max(score.share for _, score in items)),
    )


def _wrong_rows(series: Series, score: Score) -> Iterable[int]:
    return () if score.first is None else score.wrong or range(score.first, len(series.error))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}") if value < _LARGEST else _LARGEST
