"""Keep the cores busy: while one engine runs, another starts, and the next case's reference is prepared."""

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
_MOST_JOBS = 4
_ENGINE_BYTES = 2 << 30
_COPIES = 6
"""Of a 16-bit checkpoint's size: the engine's, the reference's in two dtypes, and room to work."""


class Concurrency:
    """All that talks to the user stays on the caller's thread, where Ctrl-C reaches it."""

    def __init__(self, progress: Callable[[str], None]) -> None:
        asked = os.environ.get(JOBS_VARIABLE) or str(min(cores(), _MOST_JOBS))
        if not asked.isdecimal() or not int(asked):
            raise BadUsage(f'{JOBS_VARIABLE} is "{asked}". Give a whole number, such as 1 for one engine at a time.')
        self._jobs, self._progress = int(asked), progress
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.local()

    def tell(self, line: str) -> None:
        (self._lines.put if hasattr(self._thread, "pooled") else self._progress)(line)

    def as_finished(self, runs: Iterable[CaseRun], workers: Workers) -> Generator[CaseRun]:
        """Takes the next of `runs` only when there is room for it."""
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
                        tasks.update({pool.submit(trial): run for trial in run.trials()})
                    if run not in tasks.values():
                        yield run

        try:
            for run in runs:
                if run.error or run.reference.failure or not run.to_capture:
                    yield run
                elif self._can_share(run):
                    preparing.add(task := pool.submit(run.prepare))
                    tasks[task] = run
                else:
                    yield from until_at_most(0)
                    run.prepare()
                    for trial in run.trials():
                        trial()
                    yield run
                yield from until_at_most(self._jobs)
            yield from until_at_most(0)
        finally:
            if tasks:
                with workers.cut_off():
                    pool.shutdown(cancel_futures=True)
            pool.shutdown()

    def _can_share(self, run: CaseRun) -> bool:
        """A GPU serves one process at a time, and ranks or a large model need the machine to themselves."""
        reference = run.reference
        setups = (reference.setup, reference.case.reference, *run.to_capture)
        if self._jobs == 1 or reference.case.parallel.ranks > 1 or any(devices.gpu_count(s.env) for s in setups):
            return False
        needed = _ENGINE_BYTES + _COPIES * reference.size_on_disk()
        return needed * (self._jobs + 1) < devices.free_memory()
