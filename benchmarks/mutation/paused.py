"""An engine that is started once, and whose processes are forked for each run of the workload."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NoReturn

import psutil

from benchmarks.mutation import workload
from benchmarks.mutation.apply import Compiled
from benchmarks.mutation.clients import Client
from benchmarks.mutation.tracing import trace_lines

_START_SECONDS = 180
_POLL_SECONDS, _IDLE_POLLS = 0.1, 15


class Stopped(Exception):
    """The engine gave no output. The argument is ``crashed`` or ``hung``."""


@dataclass(frozen=True)
class Job:
    stops: dict[str, dict[str, object]]
    mutant: Compiled | None = None
    traced: Path | None = None
    """The package whose executed lines to record."""


class PausedEngine:
    """The engine's processes write to `folder`: ``outputs.json``, ``modules.json`` and the executed lines."""

    def __init__(self, client: type[Client], model: str, folder: Path, job: Job) -> None:
        """Start the engine, with the job's mutant and tracing."""
        self._folder = folder
        self._pipes, theirs = zip(*(Pipe() for _ in range(client.processes)), strict=True)
        self._pid = os.fork()
        if self._pid == 0:
            self._serve(client, model, job, theirs)
        os.setpgid(self._pid, self._pid)
        for pipe in theirs:
            pipe.close()
        try:
            self.start_seconds = self._wait_until_paused()
        except Stopped:
            self.close()
            raise

    def run(self, job: Job, cpu_limit: float) -> tuple[workload.Outputs, float]:
        """Serve the workload in a fork of each process. Return the outputs and the CPU seconds that they took."""
        (outputs := self._folder / "outputs.json").unlink(missing_ok=True)
        for pipe in self._pipes:
            pipe.send(job)
        pids = [pipe.recv() for pipe in self._pipes]
        try:
            self._watch(pids, cpu_limit)
        finally:
            for pid, pipe in zip(pids, self._pipes, strict=True):
                if not pipe.poll():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            seconds = sum(pipe.recv() for pipe in self._pipes)
        if not outputs.exists():
            raise Stopped("crashed")
        return json.loads(outputs.read_text(encoding="utf-8")), seconds

    def close(self) -> None:
        os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        for pipe in self._pipes:
            pipe.close()

    def _wait_until_paused(self) -> float:
        deadline, seconds = time.monotonic() + _START_SECONDS, 0.0
        for pipe in self._pipes:
            while not pipe.poll(_POLL_SECONDS):
                if psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE:
                    raise Stopped("crashed")
                if time.monotonic() > deadline:
                    raise Stopped("hung")
            try:
                seconds += pipe.recv()
            except EOFError:
                raise Stopped("crashed") from None
        return seconds

    def _watch(self, pids: list[int], cpu_limit: float) -> None:
        """Wait until a process ends. A hang is too much CPU time or none at all, which a busy machine cannot cause."""
        idle, before = 0, 0.0
        while not wait(self._pipes, _POLL_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = [psutil.Process(pid) for pid in pids]
                used = sum(sum(process.cpu_times()[:2]) for process in processes)
                asleep = all(process.status() == psutil.STATUS_SLEEPING for process in processes)
                idle, before = (idle + 1 if asleep and used - before < _POLL_SECONDS / 4 else 0), used
                if used > cpu_limit or idle > _IDLE_POLLS:
                    raise Stopped("hung")

    def _serve(self, client: type[Client], model: str, job: Job, pipes: tuple[Connection, ...]) -> NoReturn:
        def pause(number: int) -> None:
            nonlocal job
            job = _fork_for_each_job(pipes[number])
            _prepare(job, self._folder / "serving.lines")

        try:
            os.setpgid(0, 0)
            for pipe in self._pipes:
                pipe.close()
            _prepare(job, self._folder / "starting.lines")
            engine = client(model, pause)
            outputs = {name: got for batch in workload.rounds(job.stops) for name, got in engine.send(batch).items()}
            if job.traced:
                (self._folder / "modules.json").write_text(json.dumps([*sys.modules]), encoding="utf-8")
            text = json.dumps(outputs)
            (self._folder / "outputs.json").write_text(text, encoding="utf-8")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _prepare(job: Job, lines: Path) -> None:
    trace_lines(job.traced, lines)
    if job.mutant:
        job.mutant.install()


def _fork_for_each_job(pipe: Connection) -> Job:
    """Return each job in a new child process. Send the start's CPU seconds, then each child's pid and CPU seconds."""
    gc.freeze()
    pipe.send(time.process_time())
    while True:
        job = pipe.recv()
        if (pid := os.fork()) == 0:
            return job
        pipe.send(pid)
        usage = os.wait4(pid, 0)[2]
        pipe.send(usage.ru_utime + usage.ru_stime)
