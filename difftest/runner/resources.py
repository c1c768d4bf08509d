"""What all the runs of one driver share: interpreters, workers, devices and a place for logs."""

from __future__ import annotations

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from difftest import environments
from difftest.case import Setup
from difftest.environments import devices
from difftest.runner.process.scratch import Scratch
from difftest.runner.process.session import Session
from difftest.runner.process.workers import Workers

MAKE_ROOM = "Free some space, or set TMPDIR to a folder on a larger disk."


@dataclass
class Resources:
    logs: Path
    scratch: Scratch
    workers: Workers
    consent: Callable[[str], bool]
    progress: Callable[[str], None]

    def warm_up(self, setup: Setup) -> None:
        """Start importing the engine while other work goes on."""
        self.workers.get(self.python(setup), setup)

    @contextmanager
    def session(self, setup: Setup, log: Path) -> Iterator[Session]:
        python = self.python(setup)
        with devices.hold_gpus(setup.env, self.progress), self.workers.session(python, setup, log) as session:
            yield session

    def log(self, run: str, name: str) -> Path:
        """A fresh file: what an earlier run left there is gone."""
        path = self.logs / _file_name(run) / f"{_file_name(name)}.log"
        path.unlink(missing_ok=True)
        return path

    def python(self, setup: Setup) -> Path:
        return environments.find(setup, consent=self.consent, progress=self.progress).python


def threads(setup: Setup, ranks: int = 1) -> int:
    """For each rank: OMP_NUM_THREADS if it is set, or else its share of the cores."""
    asked = setup.env.get("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", ""))
    if asked.isdecimal() and int(asked):
        return int(asked)
    return max(1, cores() // ranks)


def cores() -> int:
    """This process's share."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    return max(1, allowed // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def in_words(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"{text}." + (f" {MAKE_ROOM}" if full else "")


def _file_name(name: str) -> str:
    """Runs that overlap must not share a log: what their processes leave for the driver lies beside it."""
    safe = re.sub(r"[^\w.+=-]", "_", name).lstrip(".")[:120] or "_"
    return safe if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
