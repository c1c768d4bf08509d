"""The driver's end of one session: send it jobs, and find out why when it stops answering."""

from __future__ import annotations

import contextlib
import json
import re
import signal
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from difftest.errors import BadUsage, CouldNotTest
from difftest.trace import records
from difftest.trace.capture import Crash

_IMPORT_SECONDS = 900
_LAST_WORDS_SECONDS = 1.0
_EXCEPTION_LINE = re.compile(r"^(?:[\w.]+\.)?(\w*(?:Error|Exception)\b.*)$", re.MULTILINE)


class JobFailed(Exception):
    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.exception)
        self.crash = crash


class Session:
    def __init__(self, jobs: socket.socket, lifeline: socket.socket, log: Path, worker_log: Path) -> None:
        self.log = log
        self._jobs, self._lifeline, self._worker_log = jobs, lifeline, worker_log
        self._replies, self._status = jobs.makefile("rb"), lifeline.makefile("rb")
        self._memory_kills = _memory_kills()
        self._pid: int | None = None
        self.limit(_IMPORT_SECONDS)

    def wait_until_started(self) -> None:
        self._lifeline.settimeout(_IMPORT_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            self._pid = int(self._status.readline())
        if self._pid is None:
            cause = _last_exception(self._worker_log) or "It ended, or hung, without a word"
            raise CouldNotTest(f"The engine's interpreter did not start: {cause}. See {self._worker_log}")

    def limit(self, seconds: float) -> None:
        """The jobs from now on have this long, all together."""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def call(self, job: str, /, **arguments: Any) -> Any:
        try:
            self._jobs.settimeout(max(0.001, self._deadline - time.monotonic()))
            self._jobs.sendall(json.dumps({"job": job, "arguments": arguments}, default=str).encode() + b"\n")
            line = self._replies.readline()
        except TimeoutError:
            raise JobFailed(self._hung()) from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise JobFailed(self._ended())
        reply = json.loads(line)
        if "crash" not in reply:
            return reply["value"]
        crash = records.loads(reply["crash"], Crash, self.log)
        raise BadUsage(crash.exception) if reply["usage"] else JobFailed(crash)

    def close(self) -> None:
        """Returns once every process of the session is gone, and with them their hold on a GPU."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            if self._pid is not None:
                self._status.read()
        for stream in (self._replies, self._status, self._jobs, self._lifeline):
            stream.close()

    def _hung(self) -> Crash:
        with contextlib.suppress(psutil.Error):
            session = psutil.Process(self._pid)
            for process in (session, *session.children(recursive=True)):
                process.send_signal(signal.SIGUSR1)  # each writes its stack to the log
        time.sleep(_LAST_WORDS_SECONDS)
        return Crash(kind="hung", exception=f"TimeoutError: no answer after {self._seconds:g} seconds.")

    def _ended(self) -> Crash:
        code = 0
        with contextlib.suppress(OSError, ValueError):
            code = int(self._status.readline())
        if _memory_kills() > self._memory_kills:
            return Crash(kind="could-not-test", exception="The machine ran out of memory, and the engine was killed.")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        cause = _last_exception(self.log)
        return Crash(
            kind="killed", exception=f"The engine's process {how}." + (f" Its log ends with: {cause}" if cause else "")
        )


def _last_exception(log: Path) -> str | None:
    with contextlib.suppress(OSError):
        tail = log.read_bytes()[-20_000:].decode(errors="replace")
        lines = [line for line in tail.splitlines() if re.search(r"Fatal Python error|exit code", line)]
        return next(iter(lines[:1] or _EXCEPTION_LINE.findall(tail)[-1:]), None)
    return None


def _memory_kills() -> int:
    """How often the kernel has killed for want of memory: in this container, or else on this machine."""
    for counters in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", counters.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
