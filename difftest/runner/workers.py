"""The processes that engines run in: one worker for each interpreter and environment, which forks the sessions."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import difftest
from difftest.engines import ADAPTERS, PLUGINS
from difftest.errors import BadUsage, CouldNotTest
from difftest.runner import devices
from difftest.runner.session import Session

START_VARIABLE = "DIFFTEST_START"
_MAX_IDLE = 6
"""An imported engine holds about a gigabyte."""


class Worker:
    def __init__(self, python: Path, engine: str, env: Mapping[str, str], importable: Path, log: Path) -> None:
        self.log = log
        environment = {**os.environ, **env, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(importable), environment.get("PYTHONPATH")]))
        start = environment.get(START_VARIABLE, "fork")
        if start not in ("fork", "spawn"):
            raise BadUsage(f'{START_VARIABLE} is "{start}". It can be "fork" or "spawn".')
        flags = ["gpu"] if devices.gpu_count(env) else [start]
        self._control, theirs = socket.socketpair()
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [
            str(python),
            "-m",
            "difftest.engines.worker",
            _adapter(engine),
            str(theirs.fileno()),
            json.dumps([*env]),
        ]
        with theirs, log.open("ab") as output:
            try:
                self._process = subprocess.Popen(
                    [*command, *flags],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the driver, which then ends things in order
                )
            except OSError as error:
                raise CouldNotTest(f"Cannot run {python}: {error.strerror}.") from error

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, log: Path) -> Session:
        (jobs, their_jobs), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        session = Session(jobs, lifeline, log, self.log)
        # If the worker is dead, the session finds its sockets closed and says so.
        with their_jobs, their_lifeline, contextlib.suppress(OSError):
            socket.send_fds(self._control, [os.fsencode(log)], [their_jobs.fileno(), their_lifeline.fileno()])
        return session

    def close(self) -> None:
        self._control.close()
        if self.alive:  # it may be in the middle of an import, with a compiler running, and holds nothing of value
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Workers:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._started = 0
        self._workers: dict[tuple[object, ...], Worker] = {}
        self._importable = Path(tempfile.mkdtemp(prefix="difftest-"))
        _expose_difftest(self._importable)

    def get(self, python: Path, engine: str, env: Mapping[str, str]) -> Worker:
        """Returns at once. The engine is imported in the background."""
        key = (python, engine, *sorted(env.items()))
        worker = self._workers.pop(key, None)
        if worker is not None and not worker.alive:
            worker.close()
            worker = None
        if worker is None:
            self._started += 1
            log = self._logs / f"import-{engine}-{os.getpid()}-{self._started}.log"
            worker = Worker(python, engine, env, self._importable, log)
        self._workers[key] = worker
        if len(self._workers) > _MAX_IDLE:
            self._workers.pop(next(iter(self._workers))).close()
        return worker

    @contextlib.contextmanager
    def session(self, python: Path, engine: str, env: Mapping[str, str], log: Path) -> Iterator[Session]:
        log.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(self.get(python, engine, env).fork(log)) as session:
            session.wait_until_started()
            yield session

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
        shutil.rmtree(self._importable, ignore_errors=True)


def _adapter(engine: str) -> str:
    registered = {
        entry.name.lower(): entry.value for entry in importlib.metadata.entry_points(group="difftest.engines")
    }
    return (registered | ADAPTERS)[engine]


def _expose_difftest(folder: Path) -> None:
    """Only the package goes on a worker's path. The driver's site-packages would shadow the engine's torch."""
    (folder / "difftest").symlink_to(Path(difftest.__file__).parent)
    metadata = folder / "difftest_hooks-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: difftest-hooks\nVersion: 0\n", encoding="utf-8")
    groups = [
        f"[{group}]\n" + "".join(f"{n} = {v}\n" for n, v in entries.items()) for group, entries in PLUGINS.items()
    ]
    (metadata / "entry_points.txt").write_text("\n".join(groups), encoding="utf-8")
