"""Apply a case's `expect` entries strictly: an unlisted cause fails, and so does a listed one that is absent."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from difftest.case import Expectation
from difftest.findings import CRASH_CODES, Code, EngineResult, Finding, Stage, Verdict
from difftest.trace.plan import Plan, within

_STOPS = (*CRASH_CODES, Code.NOT_FINITE)
"""Codes that leave the rest of the run unchecked, so an entry that gives only a location does not excuse them."""


def apply(result: EngineResult, expectations: Sequence[Expectation], plan: Plan) -> None:
    """Update the verdict, reason and findings of `result` by the entries that apply to its engine and version."""
    known = [expectation for expectation in expectations if _applies(expectation, result)]
    if not known or result.verdict in (Verdict.ERROR, Verdict.SKIPPED):
        return
    causes = [finding for finding in result.findings if finding.severity == "error" and not finding.consequence]
    effects = [finding for finding in result.findings if finding.consequence]
    covered = [_covered(entry, causes, effects) + _at_closed_blocks(entry, causes, plan) for entry in known]
    others = [cause for cause in causes if not any(cause in found for found in covered)]
    absent = [entry for entry, found in zip(known, covered, strict=True) if not found and not _unseen(entry, plan)]
    if others:
        result.reason = f'"expect" does not cover the divergence at {_place(others[0].stage, others[0].location)}.'
    elif absent:
        result.reason = (
            f"The case expects a divergence at {_place(absent[0].stage, absent[0].location)}, and there is none. "
            'If the engine is fixed, remove the entry from "expect", or limit its "versions".'
        )
        stage = Stage(absent[0].stage or Stage.ACTIVATIONS)
        result.findings.append(Finding(code=Code.EXPECT_NOT_MET, stage=stage, message=result.reason))
        result.verdict = Verdict.DIVERGED if result.verdict is Verdict.MATCH else result.verdict
    elif causes:
        result.verdict = Verdict.EXPECTED
        result.reason = " ".join(dict.fromkeys(entry.reason for entry in known if entry.reason)) or None


def _covered(expectation: Expectation, causes: list[Finding], effects: list[Finding]) -> list[Finding]:
    """Return the causes that the entry covers.

    An entry that matches only a consequence covers one kind of cause in that module. The entry therefore keeps working
    when a later difftest detects the cause too.
    """
    if direct := [cause for cause in causes if _matches(expectation, cause)]:
        return direct
    places = [effect.location for effect in effects if effect.location and _matches(expectation, effect)]
    behind = [c for c in causes if c.code not in _STOPS and any(within(c.location or "", place) for place in places)]
    return [cause for cause in behind if cause.code == behind[0].code]


def _at_closed_blocks(expectation: Expectation, causes: list[Finding], plan: Plan) -> list[Finding]:
    """Return the causes at blocks where the entry names a part that was left out, and so can only show at its block."""
    blocks = {block for block, parts in plan.left_out_parts().items() if any(_names(expectation, p) for p in parts)}
    return [c for c in causes if c.location in blocks and c.code in (Code.BLOCK_OUTPUT, Code.BETWEEN_MODULES)]


def _unseen(expectation: Expectation, plan: Plan) -> bool:
    """Return whether every point that the entry names was left out, in which case no finding does not prove a fix."""
    named = {point.name for point in plan.points if _names(expectation, point.name)}
    return bool(named) and named <= set(plan.left_out)


def _names(expectation: Expectation, part: str) -> bool:
    """Return whether the entry names `part`, in a stage that compares captured values."""
    by_value = expectation.stage in (None, Stage.ACTIVATIONS, Stage.CACHE)
    return by_value and expectation.location is not None and fnmatchcase(part, expectation.location)


def _applies(expectation: Expectation, result: EngineResult) -> bool:
    if expectation.engine not in (result.name, result.engine):
        return False
    try:
        versions = SpecifierSet(expectation.versions or "")
        return not expectation.versions or versions.contains(Version(result.version or ""), prereleases=True)
    except InvalidVersion:
        return False


def _matches(expectation: Expectation, finding: Finding) -> bool:
    if finding.code in _STOPS and expectation.stage is None and not finding.consequence:
        return False
    in_place = expectation.location is None or fnmatchcase(finding.location or "", expectation.location)
    return in_place and expectation.stage in (None, finding.stage)


def _place(stage: str | None, location: str | None) -> str:
    return f"{location} ({stage})" if stage and location else location or f"the {stage} stage"
