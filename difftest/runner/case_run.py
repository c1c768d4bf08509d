"""One case in one dtype on its way through a runner: looked up, prepared, tried on each engine, and judged."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from difftest.case import Case, Setup
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.judge import Evidence, conclude, cross_engine
from difftest.runner.engine_run import EngineRun
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources, in_words
from difftest.runner.store import Entry, Key, Keys, Store

EvidenceHook = Callable[[Case, CaseResult, EngineResult, Evidence], None]


@dataclass
class _Attempt:
    setup: Setup
    engine: EngineResult
    key: Key | None = None
    entry: Entry | None = None
    failure: str | None = None
    reads: set[str] = field(default_factory=set)


class CaseRun:
    """`prepare` and the `trials` only wait for other processes, and may go to other threads. The rest may not."""

    def __init__(self, resources: Resources, reference: ReferenceClient, options: RunOptions) -> None:
        self.reference, case = reference, reference.case
        self.result = CaseResult(id=reference.id, name=case.name, model=case.model_name, dtype=reference.asked_dtype)
        self.result.tolerance = case.tolerance.model_dump(exclude_none=True) if case.tolerance else None
        self.error: DifftestError | None = None
        """What stopped the whole case, such as bad usage."""
        self._resources, self._options = resources, options
        self._attempts: list[_Attempt] = []

    @property
    def to_capture(self) -> list[Setup]:
        return [attempt.setup for attempt in self._waiting()]

    def add(self, setup: Setup, engine: EngineResult) -> None:
        self._attempts.append(_Attempt(setup, engine))

    def look_up(self, keys: Keys, store: Store) -> None:
        found = keys.of(self.reference, self.to_capture, self._options)
        for attempt, key in zip(self._waiting(), found, strict=True):
            attempt.key, attempt.entry = key, store.get(key)
            attempt.engine.reused = attempt.entry.captured if attempt.entry else None

    def prepare(self) -> None:
        try:
            make_ready(self._resources, self.reference)
        except DifftestError as error:
            self.error = error

    def trials(self) -> list[Callable[[], None]]:
        ready = self.error is None and self.reference.failure is None
        return [partial(self._try, attempt) for attempt in self._waiting() if ready]

    def judge(self, on_evidence: EvidenceHook, store: Store | None) -> None:
        reference, case, result = self.reference, self.reference.case, self.result
        plans = [attempt.entry.evidence.plan for attempt in self._attempts if attempt.entry]
        plan = reference.plan if reference.prepared else next(iter(plans), None)
        result.dtype, result.revision = plan.dtype if plan else reference.dtype, reference.revision
        result.id = case.run_id(result.dtype)
        result.reference = (plan.reference or plan.peer) if plan else None
        for attempt in self._attempts:
            engine, entry = attempt.engine, attempt.entry
            source = entry or reference
            engine.coverage[Stage.CHECKPOINT], engine.gaps = source.checked, list(source.gaps)
            if entry is None:
                engine.findings, engine.reason = list(reference.findings), attempt.failure or str(reference.failure)
                engine.verdict = Verdict.DIVERGED if engine.first_divergence else Verdict.ERROR
                continue
            evidence = replace(entry.evidence, tolerance=case.tolerance)
            on_evidence(case, result, engine, evidence)
            conclude(evidence, engine, case.expect)
            if store is not None and not engine.reused:
                self._store(attempt, entry, store)
        cross_engine.add_notes([attempt.engine for attempt in self._attempts])

    def _waiting(self) -> list[_Attempt]:
        return [attempt for attempt in self._attempts if attempt.entry is None and attempt.failure is None]

    def _try(self, attempt: _Attempt) -> None:
        started, reference = time.monotonic(), self.reference
        try:
            with self._resources.scratch.folder() as folder:
                trial = EngineRun(self._resources, reference, attempt.setup, folder)
                attempt.engine.log = str(trial.log)
                evidence = replace(trial.run(self._options), tolerance=None)
            attempt.entry = Entry(evidence=evidence, checked=reference.checked, gaps=reference.gaps)
            attempt.reads = trial.reads
        except (CouldNotTest, OSError) as error:
            attempt.failure = in_words(error)
        except DifftestError as error:
            self.error = error
        attempt.engine.seconds = round(time.monotonic() - started, 1)

    def _store(self, attempt: _Attempt, entry: Entry, store: Store) -> None:
        """A crash or an error may have been the machine's doing, so the next run tries again."""
        evidence = entry.evidence
        failed = evidence.crash or (evidence.served and evidence.served.failure)
        if attempt.key is None or failed or attempt.engine.verdict is Verdict.ERROR:
            return
        ours = (f"{self._resources.scratch.root}/", f"{self._resources.logs}/")
        reads = [path for path in attempt.reads | self.reference.reads() if not path.startswith(ours)]
        if reason := store.put(attempt.key, entry, reads):
            self._resources.progress(f"{self.result.id}: {attempt.setup.name}: its trace is not stored, since {reason}")


def make_ready(resources: Resources, reference: ReferenceClient) -> None:
    """Leaves `reference` either `prepared` or with a `failure`. A second call does nothing."""
    if reference.prepared or reference.failure is not None:
        return
    try:
        reference.prepare()
        if reference.case.reference.engine != "hf":
            EngineRun(resources, reference, reference.case.reference, reference.scratch).run_as_reference()
        reference.prepared = True
    except (CouldNotTest, OSError) as error:
        reference.failure = CouldNotTest(in_words(error))
