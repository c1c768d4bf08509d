"""The exit codes that `git bisect run` reads."""

from __future__ import annotations

from difftest.bisect.runs import Target
from difftest.findings import EngineResult, Verdict

GOOD, BAD, CANNOT_TEST = 0, 1, 125


def exit_code(result: EngineResult, target: Target | None) -> int:
    """Return the exit code for one commit. With no target finding, any divergence is bad.

    A crash other than the target makes the commit untestable, because it does not show whether the fault is there.
    """
    if target is not None:
        return {"good": GOOD, "bad": BAD}.get(target.outcome(result), CANNOT_TEST)
    return {Verdict.MATCH: GOOD, Verdict.DIVERGED: BAD}.get(result.verdict, CANNOT_TEST)
