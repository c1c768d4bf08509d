"""Run cases, one dtype at a time."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from difftest.case import DEFAULT_ENGINES, Case, Setup, Tiny
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.judge import Evidence, conclude, together
from difftest.runner import devices, environments
from difftest.runner.bench import Bench
from difftest.runner.reference import Reference, transformers_for
from difftest.runner.trial import Trial
from difftest.runner.workers import Workers


class Runner:
    """Keeps each engine imported, and the last case's reference loaded, until it is closed."""

    def __init__(
        self,
        out: Path,
        *,
        consent: Callable[[str], bool],
        progress: Callable[[str], None],
        require_gpu: bool = False,
        served: bool = False,
        reuse: bool = False,
    ) -> None:
        logs = out.absolute() / "logs"
        self._answers: dict[str, bool] = {}
        self._consent, self._require_gpu, self.served = consent, require_gpu, served
        self.bench = Bench(logs, Workers(logs), self._ask_once, progress)
        self.on_evidence: Callable[[Case, CaseResult, EngineResult, Evidence], None] = lambda *seen: None
        """Sees all that the judge will be given, just before it is."""
        self._reference: Reference | None = None
        self._unprepared: CouldNotTest | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._drop_reference()
        finally:
            self.bench.workers.close()

    def run(self, case: Case, dtype: str | None, only: str | None = None) -> CaseResult:
        """`only` names the one set-up to run."""
        model = f"tiny {case.model.tiny}" if isinstance(case.model, Tiny) else case.model
        result = CaseResult(id=f"{case.name}-{dtype}" if dtype else case.name, name=case.name, model=model, dtype=dtype)
        result.tolerance = case.tolerance.model_dump(exclude_none=True) if case.tolerance else None
        setups, left_out = self._engines(case)
        for name in left_out:
            reason = f"{name} was left out, since it is not installed. To add it: difftest engines install {name}"
            result.notes.append(reason)
            if name == only:
                result.engines.append(EngineResult(name=name, engine=name, verdict=Verdict.SKIPPED, reason=reason))
        trials = []
        for setup in (setup for setup in setups if only in (None, setup.name)):
            engine = EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR)
            result.engines.append(engine)
            if self._can_start(case, setup, engine):
                trials.append((setup, engine))
        if trials:
            self._run_trials(case, dtype, trials, result)
        return result

    def run_all(self, runs: Sequence[tuple[Case, str | None]]) -> Iterator[tuple[int, CaseResult | DifftestError]]:
        """Each run's index and outcome, in the order in which they end."""
        for index, (case, dtype) in enumerate(runs):
            try:
                yield index, self.run(case, dtype)
            except DifftestError as error:
                yield index, error

    def reference(self, case: Case, dtype: str | None) -> Reference:
        """The case's prepared reference. It stays open until another is asked for."""
        reference = self._prepared(case, dtype)
        if self._unprepared is not None:
            raise self._unprepared
        return reference

    def _ask_once(self, question: str) -> bool:
        if question not in self._answers:
            self._answers[question] = self._consent(question)
        return self._answers[question]

    def _engines(self, case: Case) -> tuple[list[Setup], list[str]]:
        """The set-ups to run, and the names of those left out."""
        if case.engines is not None:
            return list(case.engines), []
        setups = [Setup(name=name, engine=name) for name in DEFAULT_ENGINES]
        available = [setup for setup in setups if environments.available(setup)] or setups
        return available, [setup.name for setup in setups if setup not in available]

    def _can_start(self, case: Case, setup: Setup, engine: EngineResult) -> bool:
        gpus = devices.gpu_count(setup.env)
        if self._require_gpu and not gpus:
            engine.reason = "--require-gpu is set, and no GPU is visible."
        elif gpus < case.requires.gpus:
            engine.verdict, engine.reason = Verdict.SKIPPED, f"Needs {case.requires.gpus} GPUs, and {gpus} are visible."
        elif 0 < gpus < case.tensor_parallel:
            engine.reason = f"tensor_parallel is {case.tensor_parallel}, and {gpus} GPUs are visible."
        else:
            try:
                self.bench.warm_up(transformers_for(case))
                self.bench.warm_up(case.reference)
                self.bench.warm_up(setup)
                return True
            except CouldNotTest as error:
                engine.reason = str(error)
        return False

    def _run_trials(
        self, case: Case, dtype: str | None, trials: list[tuple[Setup, EngineResult]], result: CaseResult
    ) -> None:
        reference = self._prepared(case, dtype)
        result.id, result.dtype, result.revision = reference.id, reference.dtype, reference.revision
        if self._unprepared is None:
            result.reference = reference.plan.reference or reference.plan.peer
        for setup, engine in trials:
            started = time.monotonic()
            engine.coverage[Stage.CHECKPOINT], engine.gaps = reference.checked, list(reference.gaps)
            try:
                if self._unprepared is not None:
                    raise self._unprepared
                with tempfile.TemporaryDirectory(dir=reference.scratch) as folder:
                    trial = Trial(self.bench, reference, setup, Path(folder))
                    engine.log = str(trial.log)
                    evidence = trial.run(as_served=self.served)
                self.on_evidence(case, result, engine, evidence)
                conclude(evidence, engine, case.expect)
            except (CouldNotTest, OSError) as error:
                engine.findings, engine.reason = list(reference.findings), str(error)
                engine.verdict = Verdict.DIVERGED if engine.first_divergence else Verdict.ERROR
            if self._require_gpu and engine.device == "cpu" and engine.verdict in (Verdict.MATCH, Verdict.EXPECTED):
                engine.verdict, engine.reason = Verdict.ERROR, "--require-gpu is set, and the engine ran on the CPU."
            engine.seconds = round(time.monotonic() - started, 1)
        reference.make_way()
        together.add_notes([engine for _, engine in trials])

    def _prepared(self, case: Case, dtype: str | None) -> Reference:
        if self._reference is None or self._reference.case is not case or self._reference.asked_dtype != dtype:
            self._drop_reference()
            reference = Reference(self.bench, case, dtype)
            with contextlib.ExitStack() as unless_kept:
                unless_kept.callback(reference.close)
                try:
                    reference.prepare()
                    if case.reference.engine != "hf":
                        Trial(self.bench, reference, case.reference, reference.scratch).run_as_reference()
                except CouldNotTest as error:
                    self._unprepared = error
                unless_kept.pop_all()
            self._reference = reference
        return self._reference

    def _drop_reference(self) -> None:
        if self._reference is not None:
            self._reference.close()
        self._reference, self._unprepared = None, None
