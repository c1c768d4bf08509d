"""Worker processes: one per engine, interpreter and `env`. A worker imports its engine and forks the sessions."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import difftest
from difftest.case import Setup
from difftest.environments import add_ons, devices
from difftest.environments.interpreter import activated
from difftest.errors import BadUsage, CouldNotTest
from difftest.registry import PLUGINS, SERVER_VARIABLE, WATCH_VARIABLE, spec
from difftest.runner.process.session import Session

START_VARIABLE = "DIFFTEST_START"
_MAX_IDLE = 6
"""The number of workers from which an idle one is closed. An imported engine takes about a gigabyte."""

WorkerKey = tuple[object, ...]


def worker_key(python: Path, setup: Setup) -> WorkerKey:
    return (python, setup.engine, *sorted(setup.env.items()))


class Worker:
    def __init__(
        self, python: Path, engine: str, env: Mapping[str, str], importable: Path, log: Path, watching: bool = False
    ) -> None:
        self.log = log
        self.imports_file = importable / f"{log.stem}.json"
        self.sessions: set[Session] = set()
        environment = activated(python, {**os.environ, **env, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"})
        path = [importable, environment.get("PYTHONPATH"), *add_ons.folders(engine, python)]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, path)))
        environment.pop(WATCH_VARIABLE, None)
        if watching:
            environment[WATCH_VARIABLE] = str(self.imports_file)
        start = environment.get(START_VARIABLE, "fork")
        if start not in ("fork", "spawn"):
            raise BadUsage(f'{START_VARIABLE} is "{start}". It can be "fork" or "spawn".')
        # On a GPU the reference restarts for each replay, so transformers is imported ahead. The other engines start as
        # they do upstream.
        ahead = ["ahead"] if (engine, start) == ("hf", "fork") else []
        flags = ["gpu", *ahead] if devices.gpu_count(env) else [start]
        self._control, theirs = socket.socketpair()
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [str(python), "-m", "difftest.worker", spec(engine).adapter, str(theirs.fileno()), json.dumps([*env])]
        with theirs, log.open("ab") as output:
            try:
                self._process = subprocess.Popen(
                    [*command, *flags],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # only the driver gets Ctrl-C, and shuts down in order
                )
            except OSError as error:
                raise CouldNotTest(f"Cannot run {python}: {error.strerror}.") from error

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, log: Path) -> Session:
        (jobs, their_jobs), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        session = Session(jobs, lifeline, log, self.log)
        # If the worker is dead, the session finds its sockets closed and reports that.
        with their_jobs, their_lifeline, contextlib.suppress(OSError):
            socket.send_fds(self._control, [os.fsencode(log)], [their_jobs.fileno(), their_lifeline.fileno()])
        return session

    def close(self) -> None:
        self._control.close()
        if self.alive:  # it has no state to save, and may be mid-import with a compiler running
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Workers:
    """A thread-safe pool of workers."""

    def __init__(self, logs: Path, importable: Path, watching: bool = False) -> None:
        """Create the pool. With `watching`, each worker records what it imports, and leaves model files to sessions."""
        self._logs, self._importable, self._watching = logs, importable, watching
        self._started = 0
        self._workers: dict[WorkerKey, Worker] = {}
        self._lock, self._cancelling, self._closed = threading.RLock(), False, False
        expose_difftest(importable, PLUGINS)

    def get(self, python: Path, setup: Setup) -> Worker:
        """Return the setup's worker without waiting. A new worker imports the engine in the background."""
        key = worker_key(python, setup)
        with self._lock:
            if self._cancelling or self._closed:
                raise CouldNotTest("The run was stopped.")
            worker = self._workers.pop(key, None)
            if worker is None or not worker.alive:
                earlier, self._started = worker, self._started + 1
                log = self._logs / f"import-{setup.engine}-{os.getpid()}-{self._started}.log"
                env = setup.env | ({SERVER_VARIABLE: "1"} if setup.command else {})
                worker = Worker(python, setup.engine, env, self._importable, log, self._watching)
                if earlier is not None:
                    worker.sessions = earlier.sessions  # sessions outlive the worker that forked them
                    earlier.close()
            idle = [other for other, kept in self._workers.items() if not kept.sessions]
            if idle and len(self._workers) >= _MAX_IDLE:
                self._workers.pop(idle[0]).close()
            self._workers[key] = worker
        return worker

    def imported(self, key: WorkerKey) -> set[str] | None:
        """Return the files that a worker opened to import its engine, or None if it has not recorded them."""
        with self._lock:
            worker = self._workers.get(key)
        if worker is None or not worker.imports_file.exists():
            return None
        return set(json.loads(worker.imports_file.read_bytes()))

    def discard(self, key: WorkerKey) -> None:
        """End a worker, so that its next session gets a new one. Its running sessions go on."""
        with self._lock:
            if key in self._workers:
                self._workers[key].close()

    @contextlib.contextmanager
    def session(self, python: Path, setup: Setup, log: Path) -> Iterator[Session]:
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            worker = self.get(python, setup)
            worker.sessions.add(session := worker.fork(log))
        try:
            session.wait_until_started()
            yield session
        finally:
            with self._lock:
                worker.sessions.discard(session)
            session.close()

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[None]:
        """End every session and refuse new ones inside this context, so that threads waiting on them return."""
        with self._lock:
            self._cancelling = True
            self._end_all()
        try:
            yield
        finally:
            self._cancelling = False

    def close(self) -> None:
        """Close the pool permanently: a thread that outlives a second Ctrl-C must not start another engine."""
        with self._lock:
            self._closed = True
            self._end_all()

    def _end_all(self) -> None:
        for session in (session for worker in self._workers.values() for session in worker.sessions):
            session.end()
        while self._workers:
            self._workers.popitem()[1].close()


def expose_difftest(folder: Path, plugins: Mapping[str, Mapping[str, str]]) -> None:
    """Make difftest and its plugin entry points importable from `folder`, which goes on a worker's path.

    The driver's site-packages cannot go there, because it would shadow the engine's torch.
    """
    (folder / "difftest").symlink_to(Path(difftest.__file__).parent)
    write_entry_points(folder, plugins)


def write_entry_points(folder: Path, plugins: Mapping[str, Mapping[str, str]]) -> None:
    """Register `plugins` for any interpreter that has `folder` on its path."""
    metadata = folder / "difftest_hooks-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: difftest-hooks\nVersion: 0\n", encoding="utf-8")
    groups = [
        f"[{group}]\n" + "".join(f"{n} = {v}\n" for n, v in entries.items()) for group, entries in plugins.items()
    ]
    (metadata / "entry_points.txt").write_text("\n".join(groups), encoding="utf-8")
