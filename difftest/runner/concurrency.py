"""Run engines concurrently: while one runs, another starts and the next case's reference is prepared."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from difftest.environments import devices
from difftest.errors import BadUsage
from difftest.runner.case_run import CaseRun
from difftest.runner.process.workers import Workers
from difftest.runner.resources import cores

JOBS_VARIABLE = "DIFFTEST_JOBS"
_MAX_DEFAULT_JOBS = 4
_ENGINE_BYTES = 2 << 30
_COPIES = 6
"""Memory per job in multiples of a 16-bit checkpoint: the engine, the reference in two dtypes, and headroom."""


def jobs() -> int:
    """Return how many engines may run at once."""
    asked = os.environ.get(JOBS_VARIABLE) or str(min(cores(), _MAX_DEFAULT_JOBS))
    if not asked.isdecimal() or not int(asked):
        raise BadUsage(f'{JOBS_VARIABLE} is "{asked}". Give a whole number, such as 1 for one engine at a time.')
    return int(asked)


class Concurrency:
    """The scheduler of case runs. All user interaction stays on the caller's thread, which receives Ctrl-C."""

    def __init__(self, progress: Callable[[str], None]) -> None:
        self._jobs, self._progress = jobs(), progress
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.local()

    def report_progress(self, line: str) -> None:
        """Report a progress line. A pool thread queues the line for the caller's thread."""
        (self._lines.put if hasattr(self._thread, "pooled") else self._progress)(line)

    def as_finished(self, runs: Iterable[CaseRun], workers: Workers) -> Generator[CaseRun]:
        """Execute `runs` and yield each as it finishes. The next run is only taken when a job slot is free."""
        tasks: dict[Future[None], CaseRun] = {}
        preparing: set[Future[None]] = set()
        pool = ThreadPoolExecutor(self._jobs, initializer=lambda: setattr(self._thread, "pooled", True))

        def until_at_most(count: int) -> Iterator[CaseRun]:
            while len(tasks) > count or any(task.done() for task in tasks):
                done = wait(tasks, timeout=0.1, return_when=FIRST_COMPLETED).done
                while not self._lines.empty():
                    self._progress(self._lines.get())
                for task in done:
                    task.result()
                    run = tasks.pop(task)
                    if task in preparing:
                        preparing.remove(task)
                        tasks.update({pool.submit(job): run for job in run.engine_jobs()})
                    if run not in tasks.values():
                        yield run

        try:
            for run in runs:
                if run.error or run.reference.failure or not run.to_capture:
                    yield run
                elif self._can_run_concurrently(run):
                    preparing.add(task := pool.submit(run.prepare))
                    tasks[task] = run
                else:
                    yield from until_at_most(0)
                    run.prepare()
                    for job in run.engine_jobs():
                        job()
                    yield run
                yield from until_at_most(self._jobs)
            yield from until_at_most(0)
        finally:
            if tasks:
                with workers.cancelling():
                    pool.shutdown(cancel_futures=True)
            pool.shutdown()

    def _can_run_concurrently(self, run: CaseRun) -> bool:
        """Return whether `run` can share the machine. A GPU, several ranks or a large model need exclusive use."""
        reference = run.reference
        setups = (reference.setup, reference.case.reference, *run.to_capture)
        several_ranks = any(reference.case.parallel_of(setup).ranks > 1 for setup in setups)
        if self._jobs == 1 or several_ranks or any(devices.gpu_count(s.env) for s in setups):
            return False
        needed = _ENGINE_BYTES + _COPIES * reference.size_on_disk()
        return needed * (self._jobs + 1) < devices.free_memory()
