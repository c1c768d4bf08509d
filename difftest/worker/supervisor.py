"""The supervisor: the process between a worker and a session, which ends all of the session's processes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from difftest.observe.crash_dump import LOG_VARIABLE

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def supervise(serve: Callable[[], None], jobs: int, lifeline: int, log: str) -> NoReturn:
    """Run `serve` in a child process until it exits or the driver closes `lifeline`, as happens if the driver dies.

    Write two lines to `lifeline`: the child's pid, and then, once all its descendants are gone, its exit code.
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans are reparented to this process, not to init
        child = os.fork()
        if child == 0:
            os.close(lifeline)
            _run(serve, jobs, log)
        os.close(jobs)
        try:
            # A CI runner signals every process of a job.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.default_int_handler)
            os.write(lifeline, f"{child}\n".encode())
            code = _wait(child, lifeline)
        finally:
            _kill_descendants(child)
        os.write(lifeline, f"{code}\n".encode())
    finally:
        os._exit(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _run(serve: Callable[[], None], jobs: int, log: str) -> NoReturn:
    try:
        os.setsid()  # SGLang signals its caller's whole process group
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.set_inheritable(jobs, False)
        os.environ[LOG_VARIABLE] = log
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(output, 1)
        os.dup2(output, 2)
        serve()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _wait(child: int, lifeline: int) -> int:
    watch = select.poll()
    watch.register(lifeline, select.POLLIN)
    while not watch.poll(50):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return 0


def _kill_descendants(child: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in _children():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found
