"""Run a hunt: hand out each stage's work, here or on Ray, and write what comes back into the ledger."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from difftest.case import Case, Setup, Tiny
from difftest.cluster import Cluster, TaskOptions
from difftest.errors import DifftestError, Exhausted
from difftest.findings import Verdict
from difftest.hunt.book import Book
from difftest.hunt.catalogue import Catalogue, catalogue
from difftest.hunt.ledger import Architecture
from difftest.hunt.perform import perform
from difftest.hunt.work import HuntStage, Outcome, Work
from difftest.report.listener import Listener
from difftest.runner import Runner, RunOptions
from difftest.runner.concurrency import jobs

_GRACE_SECONDS = 30
"""How long the work that has begun may go on after the budget ends."""


@dataclass(frozen=True, kw_only=True)
class HuntOptions:
    types: Sequence[str]
    setups: Sequence[Setup]
    seconds: float
    seed: int
    shard: tuple[int, int] = (1, 1)
    ray: str | None = None
    install: bool = False


class Hunt:
    def __init__(self, book: Book, options: HuntOptions, out: Path, listener: Listener) -> None:
        self._book, self._options, self._out, self._listener = book, options, out, listener
        self._deadline = time.time() + options.seconds
        self._failed: set[str] = set()
        self._rechecked: set[str] = set()
        self._catalogue = Catalogue(reference="", versions={}, kinds={}, engines={})
        self._types: list[str] = []
        self.pairs: list[tuple[str, str]] = []
        """The model types and engines of this hunt."""

    def run(self) -> None:
        options = self._options
        with Runner(self._out, RunOptions(install=options.install), consent=self._listener.consent) as runner:
            self._listener.progress("Listing the architectures")
            self._catalogue = found = self._list(runner)
            self._types = list(found.engines)[options.shard[0] - 1 :: options.shard[1]]
            self.pairs = [(name, engine) for name in self._types for engine in found.engines[name]]
            self._note_unregistered(found)
            # A slow type may not finish a stage in its turn, so the stages repeat until none is left.
            while time.time() < self._deadline and any([self._run_stage(stage, runner) for stage in HuntStage]):  # noqa: C419
                pass

    def _list(self, runner: Runner) -> Catalogue:
        """Return the catalogue of the machine that will do the work."""
        job = partial(catalogue, self._options.setups, self._options.types)
        if self._options.ray is None:
            return job(runner)
        ((_, found),) = self._ray_jobs([("catalogue", job)])
        if isinstance(found, DifftestError):
            raise found
        return found

    @property
    def has_begun(self) -> bool:
        return bool(self._catalogue.versions)

    @property
    def is_empty_shard(self) -> bool:
        """Whether there are more shards than types, and this one got none."""
        return not self._types and bool(self._catalogue.engines)

    @property
    def current_rows(self) -> list[Architecture]:
        """The rows of this hunt's pairs that describe the installed releases."""
        return [row for pair in self.pairs if (row := self._current(*pair)) is not None]

    def _current(self, name: str, engine: str) -> Architecture | None:
        row = self._book.ledger.row(name, engine)
        return row if row is not None and row.version == self._catalogue.versions[engine] else None

    def _note_unregistered(self, found: Catalogue) -> None:
        with self._book.changing() as ledger:
            ledger.reference = found.reference
            for name in self._types if self._options.types else ():
                for engine in found.versions.keys() - found.engines[name]:
                    row = self._new_row(name, engine)
                    row.verdict, row.reason = Verdict.SKIPPED, f"{engine} does not register this architecture."
                    ledger.put(row)

    def _new_row(self, name: str, engine: str) -> Architecture:
        kind, version = self._catalogue.kinds[name], self._catalogue.versions[engine]
        return Architecture(type=name, engine=engine, kind=kind, version=version, verdict=Verdict.ERROR)

    def _work(self, name: str, stage: HuntStage) -> Work | None:
        """Return what is left of a stage for a type, as the ledger stands now."""
        engines, versions = self._catalogue.engines[name], self._catalogue.versions
        rows = [self._current(name, engine) or self._new_row(name, engine) for engine in engines]
        bugs = [bug for bug in self._book.ledger.findings if bug.engine in engines]
        stale = [bug for bug in bugs if bug.types[0] == name and bug.last_seen != versions[bug.engine]]
        stale = [bug for bug in stale if not bug.fixed_in and bug.id not in self._rechecked]
        rows = [row for row in rows if row.stage == stage]
        if name in self._failed or not (rows or stale):
            return None
        return Work(
            model_type=name,
            stage=stage,
            rows=rows,
            setups={setup.engine: setup for setup in self._options.setups},
            bugs=bugs,
            cases={bug.id: self._book.case_of(bug) for bug in stale},
            ran_before=[engine for engine in engines if (old := self._book.ledger.row(name, engine)) and old.is_judged],
            seed=self._options.seed,
            deadline=self._deadline,
        )

    def _run_stage(self, stage: HuntStage, runner: Runner) -> bool:
        """Give every type one turn at a stage, and return whether there was anything to do."""
        names = [name for name in self._types if self._work(name, stage)]
        if not names or time.time() >= self._deadline:
            return False
        self._listener.progress(f"{stage}: 0 of {len(names)} types")
        works = (work for name in names if time.time() < self._deadline and (work := self._work(name, stage)))
        results = self._on_ray([*works]) if self._options.ray else self._here(works, runner)
        for done, (work, outcome) in enumerate(results, 1):
            self._rechecked |= work.cases.keys()
            if isinstance(outcome, Outcome):
                self._book.add(outcome, self._catalogue.versions)
            else:
                self._failed.add(work.model_type)
                self._listener.log(f"{work.model_type} is left for the next hunt: {outcome}")
            self._listener.progress(f"{stage}: {done} of {len(names)} types, {len(self._book.new)} new findings")
        return True

    def _here(self, works: Iterator[Work], runner: Runner) -> Iterator[tuple[Work, Outcome | DifftestError]]:
        running: dict[Future[Outcome], Work] = {}
        with ThreadPoolExecutor(count := jobs()) as pool:
            try:
                while time.time() < self._deadline + _GRACE_SECONDS:
                    while len(running) < count and (work := next(works, None)):
                        running[pool.submit(perform, work, runner)] = work
                    if not running:
                        return
                    for task in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                        error = task.exception()
                        is_own = isinstance(error, DifftestError) and not isinstance(error, Exhausted)
                        yield running.pop(task), error if is_own else task.result()  # type: ignore[misc]
            finally:
                if running:  # what they would return is dropped, since their engines are killed
                    with runner.resources.workers.cancelling():
                        pool.shutdown()

    def _on_ray(self, works: list[Work]) -> Iterator[tuple[Work, Outcome | DifftestError]]:
        for index, outcome in self._ray_jobs([(work.model_type, partial(perform, work)) for work in works]):
            yield works[index], outcome

    def _ray_jobs(self, named: list[tuple[str, Callable[[Runner], object]]]) -> Iterator[tuple[int, Any]]:
        assert self._options.ray is not None
        options = TaskOptions(out=self._out.absolute(), run=RunOptions(install=self._options.install))
        with Cluster(self._options.ray, options, progress=lambda line: None) as cluster:
            yield from cluster.run_jobs([(Case(name=name, model=Tiny(tiny=name)), job) for name, job in named])
