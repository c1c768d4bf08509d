"""What all the runs of one driver share: interpreters, workers, devices and a place for logs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from difftest.case import Setup
from difftest.runner import devices, environments
from difftest.runner.session import Session
from difftest.runner.workers import Workers


@dataclass
class Bench:
    logs: Path
    workers: Workers
    consent: Callable[[str], bool]
    progress: Callable[[str], None]

    def warm_up(self, setup: Setup) -> None:
        """Start importing the engine while other work goes on."""
        self.workers.get(self._python(setup), setup.engine, setup.env)

    @contextmanager
    def session(self, setup: Setup, log: Path) -> Iterator[Session]:
        python = self._python(setup)
        with (
            devices.hold_gpus(setup.env, self.progress),
            self.workers.session(python, setup.engine, setup.env, log) as s,
        ):
            yield s

    def log(self, run: str, name: str) -> Path:
        """A fresh file: what an earlier run left there is gone."""
        path = self.logs / _file_name(run) / f"{_file_name(name)}.log"
        path.unlink(missing_ok=True)
        return path

    def _python(self, setup: Setup) -> Path:
        return environments.find(setup, consent=self.consent, progress=self.progress).python


def threads(setup: Setup, ranks: int = 1) -> int:
    """For each rank: OMP_NUM_THREADS if it is set, or else its share of the cores."""
    asked = setup.env.get("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", ""))
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    return max(1, cores // ranks // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.+=-]", "_", name).lstrip(".")[:120] or "_"
