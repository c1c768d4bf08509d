"""Score a run by difftest's rule and by the three common rules."""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.detection.faults import Fault
from benchmarks.detection.results import Result
from difftest.findings import Stage, Verdict

LOG_PROBABILITY_LIMIT, LAYER_LIMIT = 0.05, 0.045


def alarmed(result: Result) -> bool:
    return result.verdict in (Verdict.DIVERGED, Verdict.CRASHED)


def named(fault: Fault, result: Result) -> bool:
    """Return whether difftest's first divergence is where the fault was planted."""
    # A buggy patch that crashes is also blamed on its module, and must not count as a catch.
    crashes = fault.raises or fault.stage is Stage.LOAD
    if result.verdict is not (Verdict.CRASHED if crashes else Verdict.DIVERGED):
        return False
    first = result.causes[0]
    if fault.code not in (None, first.code):
        return False
    if fault.module is None:
        return first.stage is fault.stage
    location = first.location or ""
    # A block's name is a prefix of all its parts' names, so a prefix match is accepted only for a tensor or a crash.
    inside = (crashes or fault.stage is Stage.WEIGHTS) and location.startswith(f"{fault.module}.")
    return first.layer == fault.layer and (location == fault.module or inside)


def _beyond(result: Result, value: float | None, limit: float) -> bool:
    return result.verdict is Verdict.CRASHED or (value is not None and not value <= limit)


COMMON_RULES: dict[str, Callable[[Result], bool]] = {
    "Top 5": lambda result: _beyond(result, None if result.top5 is None else 1 - result.top5, 0),
    "Log-probabilities": lambda result: _beyond(result, result.gap, LOG_PROBABILITY_LIMIT),
    "Layer outputs": lambda result: _beyond(result, result.layer_error, LAYER_LIMIT),
}
RULES = {"difftest": alarmed, **COMMON_RULES}
