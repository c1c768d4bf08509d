"""Measure the wall time of `difftest run` in a subprocess."""

from __future__ import annotations

import os
import subprocess
import sys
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
