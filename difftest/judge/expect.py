"""Apply a case's `expect` entries strictly: an unlisted cause fails, and so does a listed one that is absent."""

from __future__ import annotations

import re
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
    errors = [finding for finding in result.findings if finding.severity == "error"]
    # A crash that follows from a cause is covered with it, unless an entry says which crash that is.
    pinned = any(entry.code in CRASH_CODES for entry in known)
    causes = [finding for finding in errors if not finding.consequence or (pinned and finding.code in CRASH_CODES)]
    effects = [finding for finding in result.findings if finding.consequence]
    others, absent = causes, []
    # The most exact entries choose first, so that a vague one does not take the only cause that they can match.
    for entry in sorted(known, key=lambda entry: (not entry.message, not entry.code, not entry.stage)):
        among = others if any(_matches(entry, cause) for cause in others) else causes
        found = _covered(entry, among, effects)
        found += _at_closed_blocks(entry, causes, plan)
        others = [cause for cause in others if cause not in found]
        absent += [] if found or _unseen(entry, plan) else [entry]
    if others:
        place, code = _place(others[0].stage, others[0].location), others[0].code
        result.reason = (
            f'"expect" does not cover the divergence at {place}, with code {code}. An entry covers one cause.'
        )
    elif absent:
        result.reason = (
            f"The case expects a divergence {_expected(absent[0])}, and there is none. "
            'If the engine is fixed, remove the entry from "expect", or limit its "versions".'
        )
        stage = Stage(absent[0].stage or Stage.ACTIVATIONS)
        result.findings.append(Finding(code=Code.EXPECT_NOT_MET, stage=stage, message=result.reason))
        result.verdict = Verdict.DIVERGED if result.verdict is Verdict.MATCH else result.verdict
    elif causes:
        result.verdict = Verdict.EXPECTED
        result.reason = " ".join(dict.fromkeys(entry.reason for entry in known if entry.reason)) or None
        if not any(entry.message and entry.code in (None, *CRASH_CODES) for entry in known):
            result.notes += [_pin_advice(finding) for finding in errors if finding.code in CRASH_CODES]


def _covered(expectation: Expectation, causes: list[Finding], effects: list[Finding]) -> list[Finding]:
    """Return the findings of the one cause that the entry covers: the first that it matches, and all with its code.

    An entry that matches only a consequence covers a cause in that module. The entry therefore keeps working when a
    later difftest detects the cause too. One with a `code` or a `message` must match the cause itself.
    """
    found = [cause for cause in causes if _matches(expectation, cause)]
    if not (found or expectation.code or expectation.message):
        places = [effect.location for effect in effects if effect.location and _matches(expectation, effect)]
        found = [c for c in causes if c.code not in _STOPS and any(within(c.location or "", at) for at in places)]
    return [cause for cause in found if cause.code == found[0].code]


def _pin_advice(crash: Finding) -> str:
    text = re.split(r'[\d\n"\\/{]', crash.message)[0][:60].strip()
    return f'"expect" would cover another crash here too. To pin this one, add: code: {crash.code}, message: "{text}"'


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
    pinned = expectation.code or expectation.message
    # The first release had no pins, so a stage is enough for a crash in the stages that it had.
    names_it = pinned or (expectation.stage and finding.stage is not Stage.OUTPUT)
    if finding.code in _STOPS and not names_it and not finding.consequence:
        return False
    in_place = expectation.location is None or fnmatchcase(finding.location or "", expectation.location)
    # Messages hold shapes such as [2, 64], which a glob reads as a set of characters.
    text = expectation.message and expectation.message.replace("[", "[[]")
    said = not text or fnmatchcase(finding.message, f"*{text}*")
    return in_place and said and expectation.stage in (None, finding.stage) and expectation.code in (None, finding.code)


def _expected(entry: Expectation) -> str:
    place = (entry.stage or entry.location) and f"at {_place(entry.stage, entry.location)}"
    pins = (entry.code and f"with code {entry.code}", entry.message and f'whose message has "{entry.message}"')
    return " ".join(filter(None, (place, *pins)))


def _place(stage: str | None, location: str | None) -> str:
    return f"{location} ({stage})" if stage and location else location or f"the {stage} stage"
