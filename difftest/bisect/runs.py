"""Whole runs of one set-up after another against one reference, sorted by whether they show the same finding."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from difftest.bisect import judging
from difftest.bisect.answer import Outcome
from difftest.bisect.journal import Journal, circumstances
from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.findings import CRASH_CODES, EngineResult, Finding, Verdict
from difftest.runner.engine_run import EngineRun
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources

Signature = tuple[str, str, str | None, str]


@dataclass(frozen=True)
class Wanted:
    """The finding that is searched for. Its consequences at the same place count, since a release may hide a cause."""

    signatures: frozenset[Signature]

    @classmethod
    def of(cls, bad: EngineResult, good: EngineResult | None = None) -> Wanted | None:
        """The first finding of `bad` that `good` does not have."""
        shared = {signature(finding) for finding in _errors(good)} if good else set()
        own = [finding for finding in _errors(bad) if signature(finding) not in shared]
        if not own:
            return None
        alike = [f for f in own[1:] if f.location and f.location == own[0].location and judging.by_value(f)]
        return cls(frozenset(map(signature, [own[0], *alike])))

    def outcome(self, result: EngineResult) -> Outcome:
        if any(signature(finding) in self.signatures for finding in _errors(result)):
            return "bad"
        if result.verdict is Verdict.CRASHED:
            return "refused"
        return "skipped" if result.verdict is Verdict.ERROR or result.reason else "good"


def signature(finding: Finding) -> Signature:
    """Crashes share a code, and often have no location, so the kind of exception tells them apart."""
    return str(finding.stage), finding.code, finding.location or finding.key, finding.exception_type or ""


def in_words(result: EngineResult) -> str:
    first = result.first_divergence
    if result.verdict is Verdict.CRASHED:
        crash = next((f for f in result.findings if f.code in CRASH_CODES), first)
        return "crashes" + (f" in {crash.stage}: {crash.message.splitlines()[0]}" if crash else "")
    if first is not None:
        return f"diverges at {first.location or first.stage} ({first.code})"
    if result.verdict is Verdict.MATCH:
        return "matches"
    return "could not be tested: " + (result.reason or "").partition("\n")[0]


class Runs:
    def __init__(self, resources: Resources, reference: ReferenceClient, journal: Journal) -> None:
        self._resources, self._reference, self._journal = resources, reference, journal

    def run(self, setup: Setup, asked: str) -> EngineResult:
        reference = self._reference
        key = circumstances(reference.case, reference.dtype, setup, reference.checkpoint)
        recalled = self._journal.recall(key, EngineResult)
        result = recalled or self._run(setup)
        if recalled is None and result.verdict is not Verdict.ERROR:  # what was in the way may be gone next time
            self._journal.keep(key, result)
        self._journal.tell(asked, in_words(result), resumed=recalled is not None)
        return result

    def _run(self, setup: Setup) -> EngineResult:
        try:
            with tempfile.TemporaryDirectory(dir=self._reference.scratch) as folder:
                trial = EngineRun(self._resources, self._reference, setup, Path(folder))
                result = judging.judged(trial.run(RunOptions()), setup.name, setup.engine)
        except (CouldNotTest, OSError) as error:
            return EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR, reason=str(error))
        result.log = str(trial.log)
        return result


def _errors(result: EngineResult) -> list[Finding]:
    return [finding for finding in result.findings if finding.severity == "error"]
