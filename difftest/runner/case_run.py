"""Run one case in one dtype: look it up in the store, prepare the reference, run each engine, and judge."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from difftest.case import Case, Setup
from difftest.errors import CouldNotTest, DifftestError, RefusedDtype
from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.judge import Evidence, conclude, cross_engine
from difftest.judge.verdict import needs_full_replay
from difftest.runner import kept_tensors, url_run
from difftest.runner.engine_run import EngineRun
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources, describe_error
from difftest.runner.store import Entry, Key, Keys, Store

EvidenceHook = Callable[[Case, CaseResult, EngineResult, Evidence], None]


@dataclass
class _EngineTask:
    """One setup's state within a `CaseRun`. `entry` is set once there is a trace, whether stored or new."""

    setup: Setup
    engine: EngineResult
    key: Key | None = None
    entry: Entry | None = None
    failure: str | None = None
    skipped: bool = False
    reads: set[str] = field(default_factory=set)


class CaseRun:
    """One case in one dtype, with all its engines.

    `prepare` and the callables from `engine_jobs` only wait for other processes, so they may run on other threads. The
    other methods must run on the caller's thread.
    """

    def __init__(self, resources: Resources, reference: ReferenceClient, options: RunOptions) -> None:
        self.reference, case = reference, reference.case
        self.result = CaseResult(id=reference.id, name=case.name, model=case.model_name, dtype=reference.asked_dtype)
        self.result.tolerance = case.tolerance.model_dump(exclude_none=True) if case.tolerance else None
        self.error: DifftestError | None = None
        """An error that stopped the entire case, such as bad usage."""
        self._resources, self._options = resources, options
        self._tasks: list[_EngineTask] = []

    @property
    def to_capture(self) -> list[Setup]:
        """The setups that have neither a trace nor a failure yet."""
        return [task.setup for task in self._pending()]

    @property
    def engine_reads(self) -> set[str]:
        return {path for task in self._tasks for path in task.reads}

    def add(self, setup: Setup, engine: EngineResult) -> None:
        self._tasks.append(_EngineTask(setup, engine))

    def look_up(self, keys: Keys, store: Store) -> None:
        """Compute each pending setup's key, and take its trace from the store if there is one."""
        tasks = [task for task in self._pending() if not task.setup.url]  # nothing tells when a server has changed
        found = keys.of(self.reference, [task.setup for task in tasks], self._options)
        for task, key in zip(tasks, found, strict=True):
            task.key, task.entry = key, store.get(key)
            if task.entry and needs_full_replay(task.entry.evidence, self.reference.case):
                task.entry = None  # it was stored before the case had `expect`
            task.engine.reused = task.entry.captured if task.entry else None

    def prepare(self) -> None:
        try:
            prepare_reference(self._resources, self.reference)
        except DifftestError as error:
            self.error = error

    def engine_jobs(self) -> list[Callable[[], None]]:
        """Return one callable per engine that still has to run, or none if the case or its reference failed."""
        ready = self.error is None and self.reference.failure is None
        return [partial(self._run_engine, task) for task in self._pending() if ready]

    def judge(self, on_evidence: EvidenceHook, store: Store | None) -> None:
        """Fill in `result` from each engine's trace or failure, and add the new traces to `store`."""
        reference, case, result = self.reference, self.reference.case, self.result
        plans = [task.entry.evidence.plan for task in self._tasks if task.entry]
        plan = reference.plan if reference.prepared else next(iter(plans), None)
        result.dtype, result.revision = plan.dtype if plan else reference.dtype, reference.revision
        result.id = case.run_id(result.dtype)
        result.reference = (plan.reference or plan.peer) if plan else None
        for task in self._tasks:
            engine, entry = task.engine, task.entry
            source = entry or reference
            engine.coverage[Stage.CHECKPOINT], engine.gaps = source.checked, list(source.gaps)
            if entry is None:
                engine.findings, engine.reason = list(reference.findings), task.failure or str(reference.failure)
                untested = Verdict.SKIPPED if task.skipped else Verdict.ERROR
                engine.verdict = Verdict.DIVERGED if engine.first_divergence else untested
                continue
            evidence = replace(entry.evidence, tolerance=case.tolerance)
            on_evidence(case, result, engine, evidence)
            conclude(evidence, engine, case.expect)
            if store is not None and not engine.reused:
                self._store(task, entry, store)
        cross_engine.add_notes([task.engine for task in self._tasks])

    def _pending(self) -> list[_EngineTask]:
        return [task for task in self._tasks if task.entry is None and task.failure is None]

    def _run_engine(self, task: _EngineTask) -> None:
        started, reference = time.monotonic(), self.reference
        try:
            with self._resources.scratch.folder() as folder:
                evidence = url_run.run(reference, task.setup, folder) if task.setup.url else self._capture(task, folder)
            task.entry = Entry(evidence=evidence, checked=reference.checked, gaps=reference.gaps)
        except (CouldNotTest, OSError) as error:
            task.failure, task.skipped = describe_error(error), isinstance(error, RefusedDtype)
        except DifftestError as error:
            self.error = error
        task.engine.seconds = round(time.monotonic() - started, 1)

    def _capture(self, task: _EngineTask, folder: Path) -> Evidence:
        engine_run = EngineRun(self._resources, self.reference, task.setup, folder)
        task.engine.log = str(engine_run.log)
        evidence = replace(engine_run.run(self._options), tolerance=None)
        if globs := self._options.keep_tensors:
            kept_tensors.keep(self._resources, self.reference, evidence, engine_run.capture, globs, task.engine)
        task.reads = engine_run.reads
        return evidence

    def _store(self, task: _EngineTask, entry: Entry, store: Store) -> None:
        """Store the trace, unless the run crashed or ended in an error: the machine may have caused either."""
        evidence = entry.evidence
        failed = evidence.crash or (evidence.served and evidence.served.failure)
        if task.key is None or failed or task.engine.verdict is Verdict.ERROR:
            return
        ours = (f"{self._resources.scratch.root}/", f"{self._resources.logs}/")
        reads = [path for path in task.reads | self.reference.reads() if not path.startswith(ours)]
        if reason := store.put(task.key, entry, reads):
            self._resources.progress(f"{self.result.id}: {task.setup.name}: its trace is not stored, since {reason}")


def prepare_reference(resources: Resources, reference: ReferenceClient) -> None:
    """Prepare `reference`, setting either its `prepared` or its `failure`. A second call does nothing."""
    if reference.prepared or reference.failure is not None:
        return
    try:
        reference.prepare()
        if reference.case.reference.engine != "hf":
            EngineRun(resources, reference, reference.case.reference, reference.scratch).run_as_reference()
        reference.prepared = True
    except (CouldNotTest, OSError) as error:
        reference.failure = CouldNotTest(describe_error(error))
