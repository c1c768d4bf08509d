"""The state that all runs of one driver share: interpreters, workers, devices and the log folder."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from difftest import environments
from difftest.case import Setup
from difftest.environments import devices
from difftest.environments.source_build import source_build
from difftest.findings import EngineResult
from difftest.registry import spec
from difftest.runner.process.scratch import Scratch
from difftest.runner.process.session import Session
from difftest.runner.process.workers import Workers

FREE_SPACE_HINT = "Free some space, or set TMPDIR to a folder on a larger disk."


@dataclass
class Resources:
    logs: Path
    scratch: Scratch
    workers: Workers
    consent: Callable[[str], bool]
    progress: Callable[[str], None]

    @property
    def tensors(self) -> Path:
        """The folder for `--keep-tensors`."""
        return self.logs.with_name("tensors")

    def warm_up(self, setup: Setup) -> None:
        """Start importing the engine while other work goes on."""
        if not setup.url:
            self.workers.get(self.python(setup), setup)

    @contextmanager
    def session(self, setup: Setup, log: Path) -> Iterator[Session]:
        """Wait for the setup's GPUs, then start a session in its interpreter."""
        python = self.python(setup)
        with devices.hold_gpus(setup.env, self.progress), self.workers.session(python, setup, log) as session:
            yield session

    def log(self, run: str, name: str) -> Path:
        """Return the path for a log, after deleting any log of an earlier run there."""
        path = self.logs / _file_name(run) / f"{_file_name(name)}.log"
        path.unlink(missing_ok=True)
        return path

    def tensors_of(self, run: str, name: str) -> Path:
        """Return the folder for one setup's kept tensors, after deleting those of an earlier run there."""
        folder = self.tensors / _file_name(run) / _file_name(name)
        shutil.rmtree(folder, ignore_errors=True)
        return folder

    def python(self, setup: Setup) -> Path:
        """Return the setup's interpreter, installing it if the user consents."""
        if setup.url:
            return Path(sys.executable)  # the driver sends its requests
        return environments.find(setup, consent=self.consent, progress=self.progress).python

    def describe(self, setup: Setup, result: EngineResult) -> None:
        """Record in `result` what is tested: the setup's `args`, and its build if that is not a plain release."""
        result.args = setup.model_dump(mode="json")["args"]
        if not setup.url:
            result.source = source_build(self.python(setup), spec(setup.engine).distribution, setup.env)


def threads(setup: Setup, ranks: int = 1) -> int:
    """Return the thread count per rank: OMP_NUM_THREADS if it is set, or else an equal share of the cores."""
    asked = setup.env.get("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", ""))
    if asked.isdecimal() and int(asked):
        return int(asked)
    return max(1, cores() // ranks)


def cores() -> int:
    """Return the number of cores available to this process, divided among pytest-xdist's workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    return max(1, allowed // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


def describe_error(error: Exception) -> str:
    """Return the error as a message for the user, with a hint if the disk is full."""
    if not isinstance(error, OSError):
        return str(error)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"{text}." + (f" {FREE_SPACE_HINT}" if full else "")


def _file_name(name: str) -> str:
    """Return a safe file name that is unique to `name`.

    Concurrent runs must not share a log, because their crash dumps and lists of opened files are named after it.
    """
    safe = re.sub(r"[^\w.+=-]", "_", name).lstrip(".")[:120] or "_"
    return safe if safe == name else f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
