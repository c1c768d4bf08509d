"""Time the command's start-up and pytest's collection of cases, compared with importing torch."""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.speed.rows import Row

CASES = 200
ROUNDS = 9
_SOURCE = Path(__file__).parents[2] / "cases"
_COLLECT = ("-m", "pytest", "--collect-only", "-q", "cases")


def measure(work: Path) -> Iterator[Row]:
    full, empty = _project(work / "starting-full", CASES), _project(work / "starting-empty", 0)
    commands = {
        "torch": (("-c", "import torch"), empty, 0),
        "help": (("-m", "difftest", "--help"), empty, 0),
        "collect": (_COLLECT, full, 0),
        # pytest ends with 5 when it has found no test.
        "bare": ((*_COLLECT, "-p", "no:difftest"), empty, 5),
    }
    # Interleaved, so that background load affects all equally. The first round writes bytecode, and is dropped.
    rounds = [{name: _seconds(*command) for name, command in commands.items()} for _ in range(ROUNDS + 1)][1:]
    median = {name: statistics.median(times[name] for times in rounds) for name in commands}

    def row(work: str, figure: float, detail: str) -> Row:
        against = "`import torch`"
        return Row(
            work=work, figure=figure, against=against, baseline=median["torch"], unit="s", limit=0.5, detail=detail
        )

    yield row("`difftest --help`", median["help"], f"median of {ROUNDS} fresh processes")
    yield row(f"Collecting {CASES} cases", median["collect"], "the whole `pytest --collect-only`")
    bare = f"pytest alone, with no test and without difftest's plugin, takes {median['bare']:.2f} s"
    yield row(f"Collecting {CASES} cases, difftest's part", median["collect"] - median["bare"], bare)


def _project(folder: Path, count: int) -> Path:
    """Create a project with `count` copies of this repository's cases, and its difftest.yaml."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "cases").mkdir(parents=True)
    (folder / ".git").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n", encoding="utf-8")
    shutil.copy(_SOURCE / "difftest.yaml", folder / "cases")
    sources = sorted(path for path in _SOURCE.glob("*/*.yaml") if path.name != "difftest.yaml")
    for number, source in zip(range(count), itertools.cycle(sources)):
        target = folder / "cases" / source.parent.name / f"{source.stem}-{number}.yaml"
        target.parent.mkdir(exist_ok=True)
        shutil.copy(source, target)
    return folder


def _seconds(arguments: Sequence[str], folder: Path, expected_code: int) -> float:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode != expected_code:
        raise RuntimeError(f"python {' '.join(arguments)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return seconds
