"""Run cases, one dtype at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cache
from pathlib import Path

from difftest import environments
from difftest.case import Case, Setup
from difftest.environments import checks, devices
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.runner.case_run import CaseRun, EvidenceHook, prepare_reference
from difftest.runner.concurrency import Concurrency
from difftest.runner.options import RunOptions
from difftest.runner.process.scratch import Scratch
from difftest.runner.process.workers import Workers
from difftest.runner.reference_client import ReferenceClient, transformers_for
from difftest.runner.resources import Resources, describe_error
from difftest.runner.store import Keys, Store
from difftest.runner.variants import Variant, merged, split


class Runner(AbstractContextManager["Runner"]):
    """The local executor of cases. Engines stay imported, and the last reference stays loaded, until it exits."""

    def __init__(
        self,
        out: Path,
        options: RunOptions | None = None,
        *,
        consent: Callable[[str], bool] = lambda question: False,
        progress: Callable[[str], None] = lambda line: None,
        watching: bool = False,
    ) -> None:
        """Create a runner that logs under `out`. `consent` is called once per distinct install prompt."""
        logs = out.absolute() / "logs"
        self.options = options = options or RunOptions()
        self._concurrency = Concurrency(progress)
        self._store = Store() if options.reuse and not options.keep_tensors else None  # a trace holds no tensors
        self.on_evidence: EvidenceHook = lambda *seen: None
        """A hook that receives each engine's evidence just before it is judged."""
        self.engine_reads: set[str] = set()
        """The files that any engine has opened after its patch was loaded. `reference_reads` has the references'."""
        self.reference_reads: set[str] = set()
        self._reference: ReferenceClient | None = None
        with ExitStack() as opened:
            try:
                scratch = opened.enter_context(closing(Scratch()))
                workers = opened.enter_context(closing(Workers(logs, scratch.new(), watching)))
            except OSError as error:
                raise CouldNotTest(describe_error(error)) from None
            opened.callback(self._drop_reference)
            self._opened = opened.pop_all()
        ask = cache(lambda question: options.install or consent(question))
        self.resources = Resources(logs, scratch, workers, ask, self._concurrency.report_progress)
        self._keys = Keys(self.resources)

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def run(self, case: Case, dtype: str | None, only: str | None = None) -> CaseResult:
        """Run one case in one dtype. With `only`, run just the setup of that name."""
        return merged(case, [self._run(variant) for variant in self._variants(case, dtype, only)])

    def _run(self, variant: Variant) -> CaseResult:
        with ExitStack() as on_failure:
            on_failure.callback(self._drop_reference)
            run = self._begin(self._reference_for(variant.case, variant.dtype), variant)
            (run,) = self._concurrency.as_finished([run], self.resources.workers)
            if run.error is not None:
                raise run.error
            run.reference.release_gpu()
            if run.reference.prepared:
                run.reference.reads()  # its session stays open, so nothing else collects them
            on_failure.pop_all()
        return self._judge(run)

    def run_all(self, runs: Sequence[tuple[Case, str | None]]) -> Iterator[tuple[int, CaseResult | DifftestError]]:
        """Yield each run's index and outcome, in order of completion."""
        self._drop_reference()
        running: dict[CaseRun, int] = {}
        parts: dict[int, list[CaseRun]] = {}

        def begun() -> Iterator[CaseRun]:
            for index, (case, dtype) in enumerate(runs):
                parts[index] = []
                for number, variant in enumerate(self._variants(case, dtype, None)):
                    label = f"-{number + 1}" if number else ""
                    parts[index].append(
                        self._begin(ReferenceClient(self.resources, variant.case, variant.dtype, label), variant)
                    )
                running.update(dict.fromkeys(parts[index], index))
                yield from parts[index]

        # The caller may abandon this generator, so the runner also closes `finished` on exit.
        finished = self._concurrency.as_finished(begun(), self.resources.workers)
        self._opened.callback(finished.close)
        try:
            for run in finished:
                run.reference.close()
                if (index := running.pop(run)) not in running.values():
                    done = parts.pop(index)
                    error = next((part.error for part in done if part.error), None)
                    yield index, error or merged(runs[index][0], [*map(self._judge, done)])
        finally:
            finished.close()
            for run in running:
                run.reference.close()

    def reference(self, case: Case, dtype: str | None) -> ReferenceClient:
        """Return the case's prepared reference. It stays open until a different one is requested."""
        with ExitStack() as on_failure:
            on_failure.callback(self._drop_reference)
            prepare_reference(self.resources, reference := self._reference_for(case, dtype))
            on_failure.pop_all()
        if reference.failure is not None:
            raise reference.failure
        return reference

    def _variants(self, case: Case, dtype: str | None, only: str | None) -> list[Variant]:
        def can_start(setup: Setup) -> bool:
            return self._can_start(case, setup, EngineResult(name="", engine="", verdict=Verdict.ERROR))

        return split(self.resources, case, dtype, only, can_start)

    def _begin(self, reference: ReferenceClient, variant: Variant) -> CaseRun:
        """Do the steps that may prompt or download: find the engines and the checkpoint, then look in the store."""
        run = CaseRun(self.resources, reference, self.options)
        run.error = variant.error
        try:
            self._add_engines(run, variant)
            if run.to_capture:
                reference.locate()
                if self._store is not None:
                    run.look_up(self._keys, self._store)
            for setup in (reference.setup, reference.case.reference, *run.to_capture) if run.to_capture else ():
                self.resources.warm_up(setup)
        except (CouldNotTest, OSError) as error:
            reference.failure = CouldNotTest(describe_error(error))
        except DifftestError as error:
            run.error = error
        return run

    def _add_engines(self, run: CaseRun, variant: Variant) -> None:
        case, result = run.reference.case, run.result
        result.notes += [*case.input_notes, *variant.notes]
        setups = list(case.engines or ())
        if case.engines is None:
            setups = [setup for setup in case.candidates if environments.available(setup)] or list(case.candidates)
            for name in (setup.name for setup in case.candidates if setup not in setups):
                reason = f"{name} was left out, since it is not installed. To add it: difftest engines install {name}"
                result.notes.append(reason)
                if name in (variant.names or ()):
                    result.engines.append(EngineResult(name=name, engine=name, verdict=Verdict.SKIPPED, reason=reason))
        for setup in (setup for setup in setups if variant.names is None or setup.name in variant.names):
            engine = EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR)
            result.engines.append(engine)
            engine.reason = variant.failure
            if not (variant.failure or variant.error) and self._can_start(case, setup, engine):
                self.resources.describe(setup, engine)
                run.add(setup, engine)

    def _can_start(self, case: Case, setup: Setup, engine: EngineResult) -> bool:
        """Return whether the setup's GPUs and interpreters are available. If not, record why in `engine`."""
        gpus = devices.gpu_count(setup.env)
        if broken := checks.broken_driver(setup):
            engine.reason = broken
        elif self.options.require_gpu and not gpus:
            engine.reason = "--require-gpu is set, and no GPU is visible."
        elif gpus < case.requires.gpus:
            engine.verdict, engine.reason = Verdict.SKIPPED, f"Needs {case.requires.gpus} GPUs, and {gpus} are visible."
        elif 0 < gpus < (sizes := case.parallel_of(setup)).ranks:
            engine.reason = f"With {sizes.in_words()} it needs {sizes.ranks} GPUs, and {gpus} are visible."
        else:
            try:
                needed = (transformers_for(case), case.reference, setup)
                for one in needed:
                    checks.require(one, case.parallel_of(one).ranks)
                for one in needed:
                    self.resources.python(one)
                    checks.require(one, case.parallel_of(one).ranks)  # only now is its own torch known
                return True
            except (CouldNotTest, OSError) as error:
                engine.reason = describe_error(error)
        return False

    def _judge(self, run: CaseRun) -> CaseResult:
        run.judge(self.on_evidence, self._store)
        self.engine_reads |= run.engine_reads
        self.reference_reads |= run.reference.opened_files
        for engine in run.result.engines:
            passed = engine.verdict in (Verdict.MATCH, Verdict.EXPECTED)
            if passed and self.options.require_gpu and engine.device == "cpu":
                engine.verdict, engine.reason = Verdict.ERROR, "--require-gpu is set, and the engine ran on the CPU."
        return run.result

    def _reference_for(self, case: Case, dtype: str | None) -> ReferenceClient:
        if self._reference is None or self._reference.case is not case or self._reference.asked_dtype != dtype:
            self._drop_reference()
            self._reference = ReferenceClient(self.resources, case, dtype)
        return self._reference

    def _drop_reference(self) -> None:
        reference, self._reference = self._reference, None
        if reference is not None:
            reference.close()
