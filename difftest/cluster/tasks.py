"""Submit runs to Ray, and make sure that each gets an outcome even if nodes are lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ray

from difftest.case import Case
from difftest.cluster import local_files, node, transfer
from difftest.cluster.capacity import Capacity, Unmet, need_of
from difftest.cluster.task_options import Job, TaskOptions
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult
from difftest.report.results import untested
from difftest.trace.records import atomically

MAX_TRIES = 3
"""The limit on attempts per run, so that a run that crashes its node does not crash every node."""


@dataclass
class _Run:
    index: int
    case: Case
    job: Job
    need: Capacity
    sent: list[transfer.Bundle] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)


class Tasks:
    def __init__(self, runs: Sequence[tuple[Case, Job]], options: TaskOptions, send: Callable[[Any], None]) -> None:
        self._options, self._send = options, send
        self._waiting: deque[_Run] = deque()
        self._started: dict[Any, _Run] = {}
        self._packed: WeakValueDictionary[Path, transfer.Bundle] = WeakValueDictionary()
        self._last_status = ""
        # Requests are computed once, so that losing the last GPU never moves a run to a CPU or skips it.
        nodes = _nodes()
        for index, (case, dtype) in enumerate(runs):
            if callable(dtype):
                self._waiting.append(_Run(index, case, dtype, Capacity(1, 0)))
                continue
            need = need_of(case, nodes, require_gpu=options.run.require_gpu)
            if isinstance(need, Unmet):
                send((index, untested(case, dtype, need.reason, verdict=need.verdict)))
            else:
                self._waiting.append(_Run(index, case, dtype, need))

    @property
    def left(self) -> int:
        return len(self._waiting) + len(self._started)

    def advance(self) -> None:
        """Submit waiting runs, and collect those that finish within half a second."""
        nodes = _nodes()
        self._fail_unschedulable(nodes)
        # Submit only enough to keep the nodes busy, since each task holds its files in the object store.
        while self._waiting and len(self._started) < 2 * _slots(self._waiting[0].need, nodes):
            self._start(self._waiting.popleft())
        if not self._started:
            return
        if self._last_status != (line := f"On Ray, running or waiting for a free node: {self.left}"):
            self._send(line)
            self._last_status = line
        for task in ray.wait(list(self._started), timeout=0.5)[0]:
            self._collect(task)

    def close(self) -> None:
        for task in self._started:
            ray.cancel(task, force=True)

    def _start(self, run: _Run) -> None:
        try:
            case = run.case.map_setups(local_files.with_file_urls)
            run.sent = run.sent or [self._bundle(path) for path in case.files]
        except DifftestError as error:
            self._send((run.index, error))
            return
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            self._send((run.index, CouldNotTest("Ray has no room for the case's files here. Free some disk.")))
            return
        # A GPU task gets a new worker: engines are not imported ahead there, and only exiting is sure to free the GPU.
        options = {"num_cpus": run.need.cpus, "num_gpus": run.need.gpus, "max_calls": 1 if run.need.gpus else 0}
        task = ray.remote(max_retries=0, **options)(node.run).remote(case, run.job, run.sent, self._options)
        self._started[task] = run

    def _bundle(self, path: Path) -> transfer.Bundle:
        return self._packed.get(path) or self._packed.setdefault(path, transfer.pack(path, ray.put))

    def _collect(self, task: Any) -> None:
        run = self._started.pop(task)
        try:
            answer: node.TaskResult = ray.get(task)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            fix = "A Ray node could not start difftest. Install difftest's dependencies on every node."
            self._send((run.index, CouldNotTest(f"{fix}\n{error}")))
        except ray.exceptions.RayError as error:
            self._lost(run, error)
        else:
            self._deliver(run, answer)

    def _lost(self, run: _Run, error: Exception) -> None:
        print(f"{run.case.name}: {error}", flush=True)
        out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        run.losses.append(f"its Ray node {'ran out of memory' if out_of_memory else 'or worker was lost'}")
        if len(run.losses) < MAX_TRIES:
            self._waiting.appendleft(run)
        else:
            self._send((run.index, CouldNotTest(f"It was tried {MAX_TRIES} times. The last time, {run.losses[-1]}.")))

    def _deliver(self, run: _Run, answer: node.TaskResult) -> None:
        notes = [f"Started again, since {loss}." for loss in run.losses]
        for path, content in answer.logs.items():
            try:
                with atomically(path) as partial:
                    partial.write_bytes(content)
            except OSError as error:
                notes.append(f"{path} could not be written: {error.strerror}.")
        if isinstance(answer.outcome, CaseResult):
            answer.outcome.notes += notes
        self._send((run.index, answer.outcome))

    def _fail_unschedulable(self, nodes: Sequence[Capacity]) -> None:
        unschedulable = [run for run in self._waiting if not run.need.fits(nodes)]
        self._waiting = deque(run for run in self._waiting if run.need.fits(nodes))
        for task in [task for task, run in self._started.items() if not run.need.fits(nodes)]:
            # A task that finished just before its node was lost is still collected.
            if not ray.wait([task], timeout=0)[0]:
                ray.cancel(task, force=True)
                unschedulable.append(self._started.pop(task))
        for run in unschedulable:
            self._send((run.index, CouldNotTest(f"A Ray node was lost, and none that is left offers {run.need}.")))


def _nodes() -> list[Capacity]:
    offers = [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    return [Capacity(int(offer.get("CPU", 0)), int(offer.get("GPU", 0))) for offer in offers]


def _slots(need: Capacity, nodes: Sequence[Capacity]) -> int:
    """Return how many runs of this size the nodes can execute at once."""
    return sum(offer.cpus // need.cpus for offer in nodes if need.fits([offer]))
