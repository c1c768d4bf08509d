"""One run, on the node that Ray chose for it."""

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
from difftest.cluster.task_options import PACKAGE, TaskOptions, code_digest
from difftest.errors import CouldNotTest, DifftestError
from difftest.findings import CaseResult
from difftest.report.secrets import Secrets
from difftest.runner import Runner

MAX_LOG_BYTES = 16 * 2**20
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class Answer:
    outcome: CaseResult | DifftestError
    logs: dict[Path, bytes]
    """By their places on the driver's machine."""


def run(case: Case, dtype: str | None, sent: list[transfer.Bundle], options: TaskOptions) -> Answer:
    short_id = ray.get_runtime_context().get_node_id()[:8]
    name = f"the Ray node {short_id} ({socket.gethostname()})"
    if code_digest() != options.code:
        fix = "If difftest was edited as the run began, run it again. Or else remove that copy, which hides it."
        return Answer(CouldNotTest(f"On {name}, {PACKAGE} is not the difftest that the run began with. {fix}"), {})
    # The node's environment may hold secrets that the driver does not know.
    desk, secrets = _desk(), Secrets([case])
    logs = options.out / "logs" / f"node-{short_id}"
    back = {desk.logs: logs}

    def for_driver(text: str) -> str:
        return local_files.replace_paths(secrets.redact(text), back)

    outcome: CaseResult | DifftestError
    try:
        here = {bundle.origin: transfer.unpack(bundle, desk.store, ray.get) for bundle in sent}
        back |= {place: origin for origin, place in here.items()}
        result = desk.runner(options).run(case.map_files(here.__getitem__), dtype)
        result.notes.append(f"Ran on {name}.")
        outcome = local_files.replace_paths(secrets.redact(result), back)
    except DifftestError as error:
        outcome = type(error)(for_driver(f"On {name}: {error}"))
    except Exception:
        desk.close()
        outcome = CouldNotTest(for_driver(f"A fault in difftest, on {name}:\n{traceback.format_exc()}"))
    texts = {logs / path: for_driver(text) for path, text in desk.new_logs().items()}
    return Answer(outcome, {path: text.encode(errors="surrogateescape") for path, text in texts.items()})


class _Desk:
    """What one of Ray's worker processes keeps between tasks: a runner, with its engines imported."""

    def __init__(self) -> None:
        self._root = _folder_for_life()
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
        found = {}
        for path in (path for path in self.logs.rglob("*") if path.is_file()):
            stat = path.stat()
            if self._sent.get(path) != (stat.st_size, stat.st_mtime_ns):
                self._sent[path] = stat.st_size, stat.st_mtime_ns
                found[path.relative_to(self.logs)] = _tail(path, stat.st_size)
        return found


_desk = cache(_Desk)


def _tail(path: Path, size: int) -> str:
    with path.open("rb") as file:
        if size <= MAX_LOG_BYTES:
            return file.read().decode(errors="surrogateescape")
        file.seek(size - MAX_LOG_BYTES)
        file.readline()  # half a secret would not be recognised
        return "[The start of this log was left out.]\n" + file.read().decode(errors="surrogateescape")


def _folder_for_life() -> Path:
    """Ray kills a worker and its children when it has no more use for it, so an orphan does the cleaning."""
    folder = tempfile.mkdtemp(prefix="dt-")  # short, since engines make sockets below it
    watched, _held_until_death = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; sleep 1; rm -rf -- "$0") >/dev/null 2>&1 &'
    subprocess.run(["/bin/sh", "-c", script, folder], stdin=watched, start_new_session=True, check=True)
    os.close(watched)
    return Path(folder)
