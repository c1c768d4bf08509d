"""Measure the wall time of `difftest run` in a subprocess."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from difftest.findings import EngineResult
from difftest.report.json_file import read_report


@dataclass(frozen=True)
class Timed:
    seconds: float
    engines: list[EngineResult]

    @property
    def captured(self) -> list[str]:
        return [engine.engine for engine in self.engines if not engine.reused]


def run(target: Path, out: Path, store: Path, *flags: str) -> Timed:
    """Time one run. Raise unless everything matched, since a run that fails early would look fast."""
    command = [sys.executable, "-m", "difftest", "run", str(target), "--out", str(out), *flags]
    started = time.perf_counter()
    ended = subprocess.run(command, env=os.environ | {"DIFFTEST_STORE_DIR": str(store)}, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if ended.returncode:
        raise RuntimeError(f"difftest ended with {ended.returncode}:\n{ended.stdout}\n{ended.stderr}")
    return Timed(seconds, [engine for case in read_report(out) for engine in case.engines])


def shares(seconds: dict[str, float]) -> str:
    """Format the baseline's time per engine."""
    return "Baseline: " + ", ".join(f"{engine} {share:.0f} s" for engine, share in seconds.items())


class Watching:
    """A `difftest run --watch` in a subprocess."""

    def __init__(self, target: Path, out: Path) -> None:
        self.output = ""
        """What it printed for the last run, and for any run that it dropped before that one."""
        self.answered_at = 0.0
        """When that run gave its first verdict, which may be a match at quick effort."""
        self._out = out
        command = [sys.executable, "-m", "difftest", "run", str(target), "--out", str(out), "--watch"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def wait(self, seconds: float = 900) -> None:
        """Block until it is watching again. End it, and raise, if that takes more than `seconds`."""
        assert self._process.stdout is not None
        self.output, self.answered_at = "", 0.0
        timer = threading.Timer(seconds, self._process.terminate)
        timer.start()
        try:
            for line in self._process.stdout:
                self.output += line
                if not self.answered_at and ("a match at quick effort" in line or "Watching for changes" in line):
                    self.answered_at = time.perf_counter()
                if "Watching for changes" in line:
                    return
        finally:
            timer.cancel()
        raise RuntimeError(f"difftest ended with {self._process.wait()}:\n{self.output}")

    def next_result(self) -> EngineResult:
        self.wait()
        return read_report(self._out)[0].engines[0]

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
