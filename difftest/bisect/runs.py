"""Full runs of several setups against one reference, classified by whether they show the same finding."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from difftest.bisect import judging
from difftest.bisect.answer import Outcome
from difftest.bisect.journal import Journal, base_key
from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.findings import CRASH_CODES, EngineResult, Finding, Verdict
from difftest.runner.engine_run import EngineRun
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources

Signature = tuple[str, str, str | None, str]


@dataclass(frozen=True)
class Target:
    """The finding to search for. Later value findings at its location count too: a release may not expose the cause."""

    signatures: frozenset[Signature]

    @classmethod
    def of(cls, bad: EngineResult, good: EngineResult | None = None) -> Target | None:
        """Return the first finding of `bad` that `good` does not have, or None."""
        shared = {signature(finding) for finding in _errors(good)} if good else set()
        new = [finding for finding in _errors(bad) if signature(finding) not in shared]
        if not new:
            return None
        alike = [f for f in new[1:] if f.location and f.location == new[0].location and judging.is_value_finding(f)]
        return cls(frozenset(map(signature, [new[0], *alike])))

    def outcome(self, result: EngineResult) -> Outcome:
        if any(signature(finding) in self.signatures for finding in _errors(result)):
            return "bad"
        if result.verdict is Verdict.CRASHED:
            return "refused"
        return "skipped" if result.verdict is Verdict.ERROR or result.reason else "good"


def signature(finding: Finding) -> Signature:
    """Identify a finding across runs. Crashes share a code and often lack a location, so the exception type counts."""
    return str(finding.stage), finding.code, finding.location or finding.key, finding.exception_type or ""


def describe(result: EngineResult) -> str:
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
        key = base_key(reference.case, reference.dtype, setup, reference.checkpoint)
        saved = self._journal.load(key, EngineResult)
        result = saved or self._run(setup)
        if saved is None and result.verdict is not Verdict.ERROR:  # an error may be temporary
            self._journal.save(key, result)
        self._journal.announce(asked, describe(result), resumed=saved is not None)
        return result

    def _run(self, setup: Setup) -> EngineResult:
        try:
            with tempfile.TemporaryDirectory(dir=self._reference.scratch) as folder:
                engine_run = EngineRun(self._resources, self._reference, setup, Path(folder))
                result = judging.judge(engine_run.run(RunOptions()), setup.name, setup.engine)
        except (CouldNotTest, OSError) as error:
            return EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR, reason=str(error))
        result.log = str(engine_run.log)
        return result


def _errors(result: EngineResult) -> list[Finding]:
    return [finding for finding in result.findings if finding.severity == "error"]
