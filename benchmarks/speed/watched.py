"""Run `difftest run` in a subprocess, and record its progress times, peak memory and disk use."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_EVERY = 0.1
"""The polling interval in seconds. The kernel tracks each process's peak, so only its last interval can be missed."""


@dataclass
class Watched:
    lines: list[tuple[float, str]] = field(default_factory=list)
    """Each output line, with its time in seconds. The last entry marks the exit."""
    peaks: dict[str, int] = field(default_factory=dict)
    """Peak resident bytes: of the ``driver``, and of the largest process that wrote to each log, by the log's name."""
    disk: int = 0
    """The largest drop in free disk space, in bytes."""

    def when(self, words: str) -> float:
        return next(moment for moment, line in self.lines if words in line)


def run(case: Path, out: Path) -> Watched:
    """Run `case` with one job at a time and without the store. Raise unless everything matched."""
    command = [sys.executable, "-m", "difftest", "run", str(case), "--out", str(out), "--no-cache"]
    watched, free, started = Watched(), _free_disk(), time.perf_counter()
    env = os.environ | {"DIFFTEST_JOBS": "1", "COLUMNS": "500"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:

        def listen() -> None:
            for line in process.stdout or ():
                watched.lines.append((time.perf_counter() - started, line.rstrip()))
            watched.lines.append((time.perf_counter() - started, "ended"))

        (listener := threading.Thread(target=listen)).start()
        driver = psutil.Process(process.pid)
        while process.poll() is None:
            for member in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(OSError, StopIteration):
                    name = "driver" if member is driver else Path(f"/proc/{member.pid}/fd/2").readlink().stem
                    watched.peaks[name] = max(watched.peaks.get(name, 0), memory(member.pid, "VmHWM"))
            watched.disk = max(watched.disk, free - _free_disk())
            time.sleep(_EVERY)
        listener.join()
    if process.returncode:
        raise RuntimeError("\n".join([f"difftest ended with {process.returncode}:", *(t for _, t in watched.lines)]))
    return watched


def memory(pid: int, figure: str) -> int:
    """Return a field of /proc/PID/status, such as VmHWM, in bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{figure}:"))


def _free_disk() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
