"""The driver's end of one session: send it jobs, and diagnose it when it stops responding."""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from difftest.errors import BadUsage, CouldNotTest
from difftest.observe import crash_dump
from difftest.runner.process.pace import Pace
from difftest.runner.process.post_mortem import PostMortem, end_orphans, last_exception
from difftest.trace import records
from difftest.trace.capture import Crash

_IMPORT_SECONDS = 900
_GRACE_SECONDS = 10
"""How long an engine has to report the death of one of its processes."""


class JobFailed(Exception):
    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.exception)
        self.crash = crash


class Session:
    """A connection to one forked process.

    `jobs` carries requests and replies as JSON lines. On `lifeline`, the supervisor sends the session's pid and later
    its exit code. Closing `lifeline` makes the supervisor kill the session.
    """

    def __init__(self, jobs: socket.socket, lifeline: socket.socket, log: Path, worker_log: Path) -> None:
        self.log = log
        self.show: Callable[[str], None] = lambda line: None
        """Receives the progress bar of a long job."""
        self._jobs, self._lifeline, self._worker_log = jobs, lifeline, worker_log
        self._replies, self._status = jobs.makefile("rb"), lifeline.makefile("rb")
        self._post_mortem = PostMortem(log)
        self._pid: int | None = None
        self._code: int | None = None
        self.limit(_IMPORT_SECONDS)

    def wait_until_started(self) -> None:
        self._lifeline.settimeout(_IMPORT_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            self._pid = int(self._status.readline())
        if self._pid is None:
            cause = last_exception(self._worker_log) or "It exited or hung without logging an exception"
            raise CouldNotTest(f"The engine's interpreter did not start: {cause}. See {self._worker_log}")

    def limit(self, seconds: float) -> None:
        """Set how long each of the following jobs may go without progress. See `Pace`."""
        self._seconds = seconds

    def call(self, job: str, /, **arguments: Any) -> Any:
        """Run a job and return its value. Raise `JobFailed` if it crashes or hangs, and `BadUsage` for a user error."""
        try:
            self._jobs.settimeout(self._seconds)
            self._jobs.sendall(json.dumps({"job": job, "arguments": arguments}, default=str).encode() + b"\n")
            self._wait_for_reply()
            line = self._replies.readline()
        except TimeoutError:
            raise JobFailed(self._post_mortem.timed_out(self._pid, self._seconds, self._has_answered)) from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise self._ended()
        reply = json.loads(line)
        if "crash" not in reply:
            return reply["value"]
        crash = records.loads(reply["crash"], Crash, self.log)
        # A usage error at startup, such as a bad patch, must not stop the other engines.
        if reply["usage"] and job != "start":
            raise BadUsage(crash.exception)
        raise JobFailed(self._post_mortem.killed(self._pid, None) if self._post_mortem.lost_a_process() else crash)

    def end(self) -> None:
        """Tell the supervisor to kill the session's processes. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """End the session, and wait until all its processes have exited and so released their GPUs."""
        self.end()
        if self._pid is not None and self._exit_code() is None:
            end_orphans(self._pid, self.log)
        for stream in (self._replies, self._status, self._jobs, self._lifeline):
            stream.close()
        self._post_mortem.close()

    def _wait_for_reply(self) -> None:
        """Wait until a reply can be read.

        An engine can wait forever for a process that has died. That is reported as a kill after a grace period, rather
        than as a hang after the full timeout.
        """
        lost, pace = None, Pace(crash_dump.folder_for(self.log), self._pid, self._seconds, self.show)
        with selectors.DefaultSelector() as selector:
            selector.register(self._jobs, selectors.EVENT_READ)
            selector.register(self._lifeline, selectors.EVENT_READ)
            while not (ready := selector.select(0.25)):
                pace.look()
                now = time.monotonic()
                if lost is None and self._post_mortem.lost_a_process():
                    lost = now
                if lost is not None and now > min(lost + _GRACE_SECONDS, pace.deadline):
                    raise JobFailed(self._post_mortem.killed(self._pid, None))
                if now > pace.deadline:
                    raise TimeoutError
        if all(key.fileobj is self._lifeline for key, _ in ready):
            raise self._ended()

    def _has_answered(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._jobs, selectors.EVENT_READ)
            return bool(selector.select(0))

    def _ended(self) -> JobFailed:
        if (code := self._exit_code()) is None:
            reason = "The engine's supervisor process was killed. Run the case again."
            return JobFailed(Crash(kind="could-not-test", exception=reason))
        return JobFailed(self._post_mortem.killed(self._pid, code))

    def _exit_code(self) -> int | None:
        """Wait until the supervisor has ended every process. Return the exit code, or None if the supervisor died."""
        if self._code is None:
            with contextlib.suppress(OSError, ValueError):
                self._code = int(self._status.readline())
        return self._code
