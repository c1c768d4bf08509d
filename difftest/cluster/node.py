"""The Ray task that executes one run on a node."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ray

from difftest import environments
from difftest.case import Case
from difftest.cluster import local_files, transfer
from difftest.cluster.task_options import PACKAGE, Job, TaskOptions, code_digest
from difftest.errors import CouldNotTest, DifftestError
from difftest.report.secrets import Secrets
from difftest.runner import Runner

MAX_LOG_BYTES = 16 * 2**20
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class TaskResult:
    outcome: object
    """A `CaseResult`, what a function returned, or a `DifftestError`."""
    logs: dict[Path, bytes]
    """The logs' content, keyed by their destination paths on the driver's machine."""


def run(case: Case, job: Job, sent: list[transfer.Bundle], options: TaskOptions) -> TaskResult:
    """Unpack the case's files and run it. Redact the outcome and logs, and translate their paths for the driver."""
    short_id = ray.get_runtime_context().get_node_id()[:8]
    name = f"the Ray node {short_id} ({socket.gethostname()})"
    if code_digest() != options.code:
        fix = "If difftest was edited as the run began, run it again. Otherwise remove that copy from the node."
        return TaskResult(CouldNotTest(f"On {name}, {PACKAGE} is not the difftest that the run began with. {fix}"), {})
    # The node's environment may hold secrets that the driver does not know.
    state, secrets = _worker_state(), Secrets([case])
    logs = options.out / "logs" / f"node-{short_id}"
    driver_paths = {state.logs: logs}

    def for_driver(text: str) -> str:
        return local_files.replace_paths(secrets.redact(text), driver_paths)

    outcome: object
    try:
        here = {bundle.origin: transfer.unpack(bundle, state.store, ray.get) for bundle in sent}
        driver_paths |= {place: origin for origin, place in here.items()}
        if callable(job):
            outcome = job(state.runner(options))
        else:
            result = state.runner(options).run(case.map_files(here.__getitem__), job)
            result.notes.append(f"Ran on {name}.")
            outcome = local_files.replace_paths(secrets.redact(result), driver_paths)
    except DifftestError as error:
        outcome = type(error)(for_driver(f"On {name}: {error}"))
    except Exception:
        state.close()
        outcome = CouldNotTest(for_driver(f"A fault in difftest, on {name}:\n{traceback.format_exc()}"))
    texts = {logs / path: for_driver(text) for path, text in state.new_logs().items()}
    return TaskResult(outcome, {path: text.encode(errors="surrogateescape") for path, text in texts.items()})


class _WorkerState:
    """The state that a Ray worker process keeps between tasks: a runner with its engines imported."""

    def __init__(self) -> None:
        self._root = _self_deleting_folder()
        tempfile.tempdir = str(self._root)
        self.logs, self.store = self._root / "logs", environments.cache_dir() / "received"
        self._open = contextlib.ExitStack()
        self._runners: dict[object, Runner] = {}
        self._sent: dict[Path, tuple[int, int]] = {}
        transfer.sweep(self.store)

    def runner(self, options: TaskOptions) -> Runner:
        # Engines keep the environment that they were imported in, and Ray sets it for each task.
        key = (options, *map(os.environ.get, _VISIBLE))
        if key not in self._runners:
            self.close()
            self._runners[key] = self._open.enter_context(Runner(self._root, options.run))
        return self._runners[key]

    def close(self) -> None:
        self._runners.clear()
        self._open.close()

    def new_logs(self) -> dict[Path, str]:
        """Return the logs that changed since the last call, keyed by their paths relative to the log folder."""
        found = {}
        for path in (path for path in self.logs.rglob("*") if path.is_file()):
            stat = path.stat()
            if self._sent.get(path) != (stat.st_size, stat.st_mtime_ns):
                self._sent[path] = stat.st_size, stat.st_mtime_ns
                found[path.relative_to(self.logs)] = _tail(path, stat.st_size)
        return found


_worker_state = cache(_WorkerState)


def _tail(path: Path, size: int) -> str:
    with path.open("rb") as file:
        if size <= MAX_LOG_BYTES:
            return file.read().decode(errors="surrogateescape")
        file.seek(size - MAX_LOG_BYTES)
        file.readline()  # drop the partial line: a truncated secret would not be redacted
        return "[The start of this log was left out.]\n" + file.read().decode(errors="surrogateescape")


def _self_deleting_folder() -> Path:
    """Create a temporary folder that is deleted when this process dies.

    Ray kills an unneeded worker together with its children, so an orphaned shell waits on a pipe and does the cleanup.
    """
    folder = tempfile.mkdtemp(prefix="dt-")  # short, since engines make sockets below it
    watched, _held_until_death = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; sleep 1; rm -rf -- "$0") >/dev/null 2>&1 &'
    subprocess.run(["/bin/sh", "-c", script, folder], stdin=watched, start_new_session=True, check=True)
    os.close(watched)
    return Path(folder)
