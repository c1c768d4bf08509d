"""Keep a runner open between runs, and drop whatever part of it an edit has made stale.

Three things outlive a run. A worker holds the modules that it imported, and is restarted if one of them changes. The
reference holds the checkpoint and the plan, and is kept only if the edit concerns an engine alone. The driver holds
difftest's own code, and stops if that changes. A session holds nothing: each run forks a new one.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import difftest
from difftest import environments, registry
from difftest.case import Case, Setup, discovery, locations
from difftest.environments import devices
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult, Verdict
from difftest.report.folder import DEFAULT_PARENT
from difftest.runner import Runner, RunOptions
from difftest.runner.process.workers import WorkerKey, worker_key
from difftest.runner.reference_client import transformers_for
from difftest.runner.store import named, source
from difftest.runner.store.fingerprint import walk
from difftest.watch.files import Change, Files
from difftest.watch.stale import outdates_worker, remove_bytecode

_POLL_SECONDS, _SETTLE_SECONDS = 0.05, 0.03
_IDLE_SHARE = 0.1
"""The share of a core that looking at every file may take between runs."""
_MAX_LIKELY = 100
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml")
_REPORTS = ("report.json", "report.html", "junit.xml", "summary.md")
_REWRITTEN_AFTER = 3
"""After changing during this many runs in a row, a data file is taken for one that the run itself writes."""

Outcome = CaseResult | DifftestError


class Watch(AbstractContextManager["Watch"]):
    """An executor of cases that outlives a run. It yields an outcome only if no watched file changed meanwhile."""

    def __init__(self, targets: Iterable[str], options: RunOptions) -> None:
        self.interrupted = False
        """Whether a file changed during the last run, whose remaining outcomes were therefore dropped."""
        self.on_quick_match: Callable[[CaseResult], None] = lambda result: None
        """A hook for a match at quick effort, which is followed by the run at the case's own effort."""
        self._options, self._opened = options, ExitStack()
        self._runner: Runner | None = None
        self._started = time.time_ns()
        self._ignored_folders: tuple[str, ...] = ("/proc/", "/sys/", "/dev/")
        self._ignored_files: set[str] = set()
        self._rewritten: Counter[str] = Counter()
        self._own, self._cases, self._reference = (Files(self._is_ignored) for _ in range(3))
        self._code: dict[WorkerKey, Files] = {}
        self._imported_after: dict[WorkerKey, int] = {}
        self._likely: set[str] = set()
        """The files that are likely to be edited: those of the model and the case, and those edited before."""
        self._next_scan = 0.0
        self._kept: Case | None = None
        """The case whose reference is still loaded and valid."""
        self._reference_workers: set[WorkerKey] = set()
        self._own.add_listing("difftest", partial(_files_in, Path(difftest.__file__).parent), self._started)
        for target in targets:
            self._likely.add(str(Path(target).absolute()))
            self._cases.add_listing(target, partial(_case_files, Path(target).absolute()), self._started)

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    @contextlib.contextmanager
    def reading_cases(self) -> Iterator[None]:
        """Watch the files that the cases name while they are loaded inside this context, even if loading fails."""
        with locations.recording() as paths:
            try:
                yield
            finally:
                self._cases.add(paths, self._started)
                self._likely.update([*map(str, paths)][:_MAX_LIKELY])

    def open(
        self, out: Path, consent: Callable[[str], bool], progress: Callable[[str], None]
    ) -> AbstractContextManager[Self]:
        """Begin a run. Every run must have the same `out`."""
        self._consent, self._progress = consent, progress
        if self._runner is None:
            runner = Runner(
                out,
                self._options,
                consent=lambda question: self._consent(question),
                progress=lambda line: self._progress(line),
                watching=True,
            )
            self._runner = self._opened.enter_context(runner)
            ours = (runner.resources.scratch.root, runner.resources.logs, runner.resources.tensors)
            self._ignored_folders += tuple(f"{folder}/" for folder in ours)
            self._ignored_files = {str(out.absolute() / name) for name in _REPORTS}
        return contextlib.nullcontext(self)

    def run_all(self, runs: Sequence[tuple[Case, str | None]]) -> Iterator[tuple[int, Outcome]]:
        """Yield each run's index and outcome, as `Runner.run_all` does. Stop early if a file has changed."""
        runner = self._runner
        assert runner is not None
        self._watch_cases(runner, [case for case, _ in runs])
        with contextlib.closing(self._outcomes(runner, runs)) as outcomes:
            for outcome in outcomes:
                self._watch_reads(runner)
                self._note_model_files(outcome[1])
                if changed := {change.path for change in self._changes()}:
                    self.interrupted, data = True, (path for path in changed if not path.endswith(_SOURCE_SUFFIXES))
                    self._rewritten = Counter({path: self._rewritten[path] + 1 for path in data}) | self._given_up()
                    return
                yield outcome
        self._rewritten = self._given_up()

    @property
    def unwatched(self) -> list[str]:
        """The files that are no longer watched, because every run changed them."""
        return sorted(self._given_up())

    def wait(self) -> list[str]:
        """Block until files have changed, drop what they make stale, and return their paths."""
        # Looking at every file takes tenths of a second, so the likeliest ones are looked at more often.
        while not (self.interrupted or any(files.any_changed(self._likely) for files in self._groups)):
            if time.monotonic() > self._next_scan and self._changes():
                break
            time.sleep(_POLL_SECONDS)
        time.sleep(_SETTLE_SECONDS)  # an editor may save in several writes
        return self.refresh()

    def refresh(self) -> list[str]:
        """Drop whatever is stale, and return the paths that changed. Call it before the cases are loaded again."""
        self._started, self.interrupted = time.time_ns(), False
        if own := self._own.changes():
            raise CouldNotTest(f"difftest's own code has changed ({own[0].path}). Start the command again.")
        code = {key: files.changes(accept=True) for key, files in self._code.items()}
        reference = self._reference.changes(accept=True)
        # A file that is no longer watched may have changed, so whatever holds it counts as stale.
        unwatched = set(self.unwatched)
        held = any(self._reference.ending_with(path) for path in unwatched)
        if reference or held or any(code.get(key) for key in self._reference_workers):
            self._kept = None
        changes = [*self._cases.changes(accept=True), *reference, *(c for found in code.values() for c in found)]
        for change in changes:
            remove_bytecode(Path(change.path))
        if self._runner is not None:
            workers = self._runner.resources.workers
            for key, found in code.items():
                if outdates_worker(found, imported := workers.imported(key)) or unwatched & (imported or set()):
                    workers.discard(key)
                    self._imported_after[key] = self._started
                    self._kept = None if key in self._reference_workers else self._kept
        paths = sorted({change.path for change in changes})
        self._likely.update(paths if len(paths) <= _MAX_LIKELY else ())
        return paths

    def _outcomes(self, runner: Runner, runs: Sequence[tuple[Case, str | None]]) -> Generator[tuple[int, Outcome]]:
        kept, self._kept = self._kept, None
        if len(runs) != 1:
            yield from runner.run_all(runs)
            return
        # The runner keeps its reference for as long as it is given the same object.
        ((case, dtype),) = runs
        case = kept if kept is not None and kept == case else case
        try:
            early = self._quick_failure(runner, case, dtype) if case is kept else None
            result = early or runner.run(case, dtype)
        except DifftestError as error:
            yield 0, error
        else:
            self._kept = None if any(engine.verdict is Verdict.ERROR for engine in result.engines) else case
            yield 0, result

    def _quick_failure(self, runner: Runner, case: Case, dtype: str | None) -> CaseResult | None:
        """Run at quick effort first, which shows most faults sooner. Return the result if every engine fails."""
        # On a GPU each run imports the engine. An expected divergence may need the case's own effort.
        if case.effort == "quick" or case.expect or any(devices.gpu_count(setup.env) for setup in case.candidates):
            return None
        with runner.reference(case, dtype).at_quick_effort():
            result = runner.run(case, dtype)
        verdicts = {engine.verdict for engine in result.engines}
        if verdicts == {Verdict.MATCH}:
            self._watch_reads(runner)
            if not self._changes():
                self.on_quick_match(result)
        return result if verdicts <= {Verdict.DIVERGED, Verdict.CRASHED} else None

    def _watch_cases(self, runner: Runner, cases: Sequence[Case]) -> None:
        """Watch what the cases name, and the code of their interpreters, before any of it is used."""
        since, self._reference_workers = self._started, set()
        for case in cases:
            alone = case.model_copy(update={"engines": None})
            self._reference.add([*filter(Path.is_file, alone.files), *named.fingerprint(case.reference).files], since)
            for folder in filter(Path.is_dir, alone.files):
                self._reference.add_listing(folder, partial(_files_in, folder), since)
            engines = [setup for setup in case.candidates if case.engines or environments.available(setup)]
            others: set[str] = set()
            for setup in engines:
                self._cases.add(named.fingerprint(setup).files, since)
                self._watch_code(runner, setup)
                others.add(_package(setup))
            for setup in (transformers_for(case), case.reference):
                self._reference_workers.update(self._watch_code(runner, setup, others - {_package(setup)}))

    def _watch_code(self, runner: Runner, setup: Setup, without: Iterable[str] = ()) -> list[WorkerKey]:
        """Watch a setup's code, and return its worker's key. Return none if the run will fail to find its interpreter.

        `without` names the packages of the other engines. They may share an interpreter with the reference, and an edit
        to one of them must not drop the reference.
        """
        try:
            key = worker_key(python := runner.resources.python(setup), setup)
        except (DifftestError, OSError):
            return []
        if key not in self._code:
            code = source.locate(python, setup.env, _package(setup))
            skipped = {path for package in without for path in source.locate(python, setup.env, package).named(package)}
            self._code[key], self._imported_after[key] = Files(self._is_ignored), self._started
            self._code[key].add_listing(key, partial(source.editable_files, code, skipped), time.time_ns())
        return [key]

    def _watch_reads(self, runner: Runner) -> None:
        """Watch the files that are known only once they have been opened."""
        for key, files in self._code.items():
            imported = runner.resources.workers.imported(key) or ()
            files.add((path for path in imported if path.endswith((".py", ".so"))), self._imported_after[key])
        for files, paths in ((self._cases, runner.engine_reads), (self._reference, runner.reference_reads)):
            files.add((path for path in paths if not os.path.isdir(path)), self._started)  # noqa: PTH112
            for folder in (path for path in paths if path.endswith("/")):
                files.add_listing(folder, partial(walk, folder, lambda subfolder: False), self._started)

    def _note_model_files(self, outcome: Outcome) -> None:
        names = {engine.model_file for engine in outcome.engines} if isinstance(outcome, CaseResult) else ()
        for name in filter(None, names):
            self._likely.update(path for files in self._code.values() for path in files.ending_with(name))

    @property
    def _groups(self) -> list[Files]:
        return [self._own, self._cases, self._reference, *self._code.values()]

    def _changes(self) -> list[Change]:
        started = time.process_time()
        found = [change for files in self._groups for change in files.changes()]
        self._next_scan = time.monotonic() + (time.process_time() - started) / _IDLE_SHARE
        return found

    def _given_up(self) -> Counter[str]:
        return Counter({path: count for path, count in self._rewritten.items() if count >= _REWRITTEN_AFTER})

    def _is_ignored(self, path: str) -> bool:
        ours = path.startswith(self._ignored_folders) or path in self._ignored_files
        return ours or self._rewritten.get(path, 0) >= _REWRITTEN_AFTER


def _package(setup: Setup) -> str:
    return registry.spec(setup.engine).distribution.replace("-", "_")


def _files_in(folder: Path) -> Iterator[str]:
    return walk(str(folder), lambda path: not Path(path).name.startswith(".") and Path(path).name != DEFAULT_PARENT)


def _case_files(target: Path) -> list[str]:
    """Return the case files of a target, and their defaults."""
    try:
        is_folder = target.is_dir() and not discovery.is_checkpoint(target)
        cases = discovery.case_files(target) if is_folder else [target] if discovery.is_yaml(target) else []
        return [str(file) for case in cases for file in (case, *discovery.defaults_files(case))]
    except (DifftestError, OSError):
        return []  # loading the cases reports it
