"""The exit codes that `git bisect run` reads."""

from __future__ import annotations

from difftest.bisect.runs import Wanted
from difftest.findings import EngineResult, Verdict

GOOD, BAD, CANNOT_TEST = 0, 1, 125


def exit_code(result: EngineResult, wanted: Wanted | None) -> int:
    """With no finding to look for, any divergence is bad. A commit that crashes may hide the fault or not have it."""
    if wanted is not None:
        return {"good": GOOD, "bad": BAD}.get(wanted.outcome(result), CANNOT_TEST)
    return {Verdict.MATCH: GOOD, Verdict.DIVERGED: BAD}.get(result.verdict, CANNOT_TEST)
