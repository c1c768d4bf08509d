"""Hand runs to Ray, and see each to an outcome whatever becomes of the nodes."""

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
from difftest.cluster.resources import Resources, Unmet, need_of
from difftest.cluster.task_options import TaskOptions
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult
from difftest.report.results import untested
from difftest.trace.records import atomically

ATTEMPTS = 3
"""A run that brings its node down must not do so to them all."""


@dataclass
class _Run:
    index: int
    case: Case
    dtype: str | None
    need: Resources
    sent: list[transfer.Bundle] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)


class Tasks:
    def __init__(
        self, runs: Sequence[tuple[Case, str | None]], options: TaskOptions, tell: Callable[[Any], None]
    ) -> None:
        self._options, self._tell = options, tell
        self._waiting: deque[_Run] = deque()
        self._started: dict[Any, _Run] = {}
        self._packed: WeakValueDictionary[Path, transfer.Bundle] = WeakValueDictionary()
        self._said = ""
        # Settled once, so that losing the last GPU never moves a run to a CPU or turns it into a skip.
        nodes = _nodes()
        for index, (case, dtype) in enumerate(runs):
            need = need_of(case, nodes, require_gpu=options.run.require_gpu)
            if isinstance(need, Unmet):
                tell((index, untested(case, dtype, need.reason, verdict=need.verdict)))
            else:
                self._waiting.append(_Run(index, case, dtype, need))

    @property
    def left(self) -> int:
        return len(self._waiting) + len(self._started)

    def advance(self) -> None:
        nodes = _nodes()
        self._give_up_on_misfits(nodes)
        # Only as many as keep the nodes busy, since each holds its files in the object store.
        while self._waiting and len(self._started) < 2 * _room(self._waiting[0].need, nodes):
            self._start(self._waiting.popleft())
        if not self._started:
            return
        if self._said != (line := f"On Ray, running or waiting for a free node: {self.left}"):
            self._tell(line)
            self._said = line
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
            self._tell((run.index, error))
            return
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            self._tell((run.index, CouldNotTest("Ray has no room for its files on this machine. Free some disk.")))
            return
        # On a GPU nothing is imported ahead, and only a process that has ended is sure to have let go of it.
        options = {"num_cpus": run.need.cpus, "num_gpus": run.need.gpus, "max_calls": 1 if run.need.gpus else 0}
        task = ray.remote(max_retries=0, **options)(node.run).remote(case, run.dtype, run.sent, self._options)
        self._started[task] = run

    def _bundle(self, path: Path) -> transfer.Bundle:
        return self._packed.get(path) or self._packed.setdefault(path, transfer.pack(path, ray.put))

    def _collect(self, task: Any) -> None:
        run = self._started.pop(task)
        try:
            answer: node.Answer = ray.get(task)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            fix = "A Ray node could not start difftest. Install difftest's dependencies on every node."
            self._tell((run.index, CouldNotTest(f"{fix}\n{error}")))
        except ray.exceptions.RayError as error:
            self._lost(run, error)
        else:
            self._deliver(run, answer)

    def _lost(self, run: _Run, error: Exception) -> None:
        print(f"{run.case.name}: {error}", flush=True)
        out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        run.losses.append(f"its Ray node {'ran out of memory' if out_of_memory else 'or worker was lost'}")
        if len(run.losses) < ATTEMPTS:
            self._waiting.appendleft(run)
        else:
            self._tell((run.index, CouldNotTest(f"It was tried {ATTEMPTS} times. The last time, {run.losses[-1]}.")))

    def _deliver(self, run: _Run, answer: node.Answer) -> None:
        notes = [f"Started again, since {loss}." for loss in run.losses]
        for path, content in answer.logs.items():
            try:
                with atomically(path) as partial:
                    partial.write_bytes(content)
            except OSError as error:
                notes.append(f"{path} could not be written: {error.strerror}.")
        if isinstance(answer.outcome, CaseResult):
            answer.outcome.notes += notes
        self._tell((run.index, answer.outcome))

    def _give_up_on_misfits(self, nodes: Sequence[Resources]) -> None:
        misfits = [run for run in self._waiting if not run.need.fits(nodes)]
        self._waiting = deque(run for run in self._waiting if run.need.fits(nodes))
        for task in [task for task, run in self._started.items() if not run.need.fits(nodes)]:
            # One that ended just before its node did is still collected.
            if not ray.wait([task], timeout=0)[0]:
                ray.cancel(task, force=True)
                misfits.append(self._started.pop(task))
        for run in misfits:
            self._tell((run.index, CouldNotTest(f"A Ray node was lost, and none that is left offers {run.need}.")))


def _nodes() -> list[Resources]:
    offers = [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    return [Resources(int(offer.get("CPU", 0)), int(offer.get("GPU", 0))) for offer in offers]


def _room(need: Resources, nodes: Sequence[Resources]) -> int:
    """How many such runs the nodes hold at once."""
    return sum(offer.cpus // need.cpus for offer in nodes if need.fits([offer]))
