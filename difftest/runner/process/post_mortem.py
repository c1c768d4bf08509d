"""Diagnose a hung or killed session from its crash dumps and log, when no process reported an exception."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from difftest.errors import CouldNotTest
from difftest.observe import crash_dump
from difftest.runner.process import stall
from difftest.trace import records
from difftest.trace.capture import Crash

_OUT_OF_MEMORY = "The machine ran out of memory, and the engine was killed."

_ANSWER_SECONDS = 3.0
_EXCEPTION_LINE = re.compile(r"^(?:[\w.]+\.)?(\w*(?:Error|Exception)\b.*)$", re.MULTILINE)
_FATAL = re.compile(r"Fatal Python error: (.*)")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SKIPPED_FRAMES = re.compile(
    r"^<|/difftest/(engines|observe|cpu|worker|reference)/|-packages/torch/|/lib/python[\d.]+/(?!\w+-packages/)"
)


class PostMortem:
    def __init__(self, log: Path) -> None:
        self._log, self._folder = log, crash_dump.folder_for(log)
        self._oom_kills = _oom_kills()
        shutil.rmtree(self._folder, ignore_errors=True)

    def timed_out(self, session: int | None, seconds: float, has_answered: Callable[[], bool]) -> Crash:
        """Return a crash that says where the model hung, or one of the kind "could-not-test" if it may only be slow."""
        running = [pid for pid in self._model_pids() if _is_alive(pid)]
        if stall.is_stuck([self._folder / f"{pid}.json" for pid in running], seconds, has_answered):
            return self._hung(session, running, seconds)
        doing = self._last_location(running)
        where = f" It was in {doing.module}." if doing.module else ""
        exception = f"There was no progress for {seconds:g} seconds, but no sign of a hang.{where} Raise timeout."
        return Crash(kind="could-not-test", exception=exception)

    def _hung(self, session: int | None, running: list[int], seconds: float) -> Crash:
        """Signal the session's processes to dump their stacks, and return a crash that says where the model hung."""
        # Only the session and the model's processes handle the signal. It would kill any other process, and the engine
        # would then shut down.
        for pid in {*running, *([session] if session else [])}:
            with contextlib.suppress(psutil.Error):
                psutil.Process(pid).send_signal(crash_dump.ASK)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if all((self._folder / f"{pid}.answered").exists() for pid in running):
                break
        exception = f"TimeoutError: no answer after {seconds:g} seconds."
        return replace(self._last_location(running), kind="hung", exception=exception)

    def lost_a_process(self) -> bool:
        """Return whether a process that ran the model has died. Its parent reports that as an unrelated exception."""
        return not all(map(_is_alive, self._model_pids()))

    def killed(self, session: int | None, code: int | None) -> Crash:
        """Return a crash that says how and where a process died. `code` is the session's exit code, if it ended."""
        noted = self._model_pids()
        fatal = {pid: found[1] for pid in noted if (found := _FATAL.search(self._stack(pid)))}
        if not fatal and _oom_kills() > self._oom_kills:
            return Crash(kind="could-not-test", exception=_OUT_OF_MEMORY, cause="out-of-memory")
        suspects = [*fatal] or [pid for pid in noted if not _is_alive(pid)]
        logged = None
        if fatal:
            exception = f"The engine's process died of a fatal signal: {fatal[suspects[0]]}."
        elif code is not None and session in suspects:
            exception = f"The engine's process {_exit_reason(code)}."
        elif match := re.search(r"exit ?code:? (-?\d+)", _tail(self._log)):
            # A parent exits when it loses a child, so the child's exit code in the log is the informative one.
            exception = f"The engine's process {_exit_reason(int(match[1]))}."
        elif suspects or code is None:
            exception = "The process that ran the engine's model ended without an exception."
        else:
            logged = last_exception(self._log)
            detail = f" Its log ends with: {logged}" if logged else ""
            exception = f"The engine's process {_exit_reason(code)}.{detail}"
        name = found[0] if (found := re.match(r"\w*(Error|Exception)\b", logged or "")) else None
        return replace(self._last_location(suspects), kind="killed", exception=exception, exception_type=name)

    def close(self) -> None:
        """Append the dumped stacks to the log, where the user will look, and delete the crash dumps."""
        with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as log:
            log.writelines(f"\nProcess {pid}:\n{stack}" for pid in self._model_pids() if (stack := self._stack(pid)))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _model_pids(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.json"))

    def _stack(self, pid: int) -> str:
        return _tail(self._folder / f"{pid}.stack", 200_000)

    def _last_location(self, pids: list[int]) -> Crash:
        for pid in pids:
            with contextlib.suppress(OSError, CouldNotTest):
                return replace(records.read(self._folder / f"{pid}.json", Crash), frame=_top_frame(self._stack(pid)))
        return Crash(exception="")


def end_orphans(session: int, log: Path) -> None:
    """Kill the session's processes when its supervisor was killed and cannot do so.

    A process that has left the Unix session is recognised by the log path in its environment.
    """
    deadline = time.monotonic() + _ANSWER_SECONDS * 10
    while time.monotonic() < deadline and (found := [p for p in psutil.process_iter() if _belongs(p, session, log)]):
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _belongs(process: psutil.Process, session: int, log: Path) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if _is_alive(process.pid):
            return os.getsid(process.pid) == session or process.environ().get(crash_dump.LOG_VARIABLE) == str(log)
    return False


def last_exception(log: Path) -> str | None:
    """Return the fatal error at the end of the log, or else the last exception line there."""
    tail = _tail(log)
    fatal = _FATAL.search(tail)
    return fatal[0] if fatal else next(iter(_EXCEPTION_LINE.findall(tail)[-1:]), None)


def _top_frame(dump: str) -> str | None:
    """Return the innermost frame of a faulthandler dump that is outside `_SKIPPED_FRAMES`.

    The thread that faulthandler marks as having taken the signal is searched first, then the main thread, which it
    lists last.
    """
    threads = [block for block in dump.split("\n\n") if _FRAME.search(block)]
    for thread in [block for block in threads if "Current thread" in block][:1] + threads[-1:]:
        for file, line, function in _FRAME.findall(thread):
            if not _SKIPPED_FRAMES.search(file):
                short = file.rpartition("-packages/")[2] if "-packages/" in file else Path(file).name
                return f"{function}, {short}:{line}"
    return None


def _exit_reason(code: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names.get(code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"


def _tail(path: Path, size: int = 20_000) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")
    return ""


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def _oom_kills() -> int:
    """Return the kernel's count of out-of-memory kills in this container, or else on this machine."""
    for counters in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", counters.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
