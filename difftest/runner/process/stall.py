"""Tell an engine that is stuck from one that is only slow, once its time is up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from difftest.errors import CouldNotTest
from difftest.trace import records
from difftest.trace.capture import Crash

_WATCH_SECONDS = 20.0
"""How long the engine is watched for progress after its timeout, or for as long again as a shorter timeout."""
_BUSY = 0.02
"""The share of a core from which a process is computing. It is small, because a loaded machine gives it little."""


def is_stuck(notes: list[Path], timeout: float, has_answered: Callable[[], bool]) -> bool:
    """Return whether the engine is shown to be stuck.

    `notes` are the ``PID.json`` files of its ranks, which a rank rewrites for each tensor that it loads and each module
    that it runs. See `observe.crash_dump`.
    """
    if not notes:
        return False  # it is still starting, and nothing shows how far it has got
    changed, used, seconds = _last_change(notes), _cpu_seconds(notes), min(timeout, _WATCH_SECONDS)
    stalled, deadline = time.time() - changed + seconds, time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if has_answered() or _last_change(notes) != changed:
            return False
    if _cpu_seconds(notes) - used < _BUSY * seconds:
        return True
    # A rank that computes may be in one long kernel. But a decode step costs less than the prefill before it, and
    # between steps there is nothing long to compute: there, the scheduler is spinning on a request that it never runs.
    return stalled > timeout / 2 and any(map(_is_in_quick_work, notes))


def _is_in_quick_work(note: Path) -> bool:
    with contextlib.suppress(OSError, CouldNotTest):
        doing = records.read(note, Crash)
        return doing.phase == "decode" or (doing.phase is not None and doing.module is None)
    return False


def _last_change(notes: list[Path]) -> float:
    return max(note.stat().st_mtime for note in notes)


def _cpu_seconds(notes: list[Path]) -> float:
    """Return the CPU time of the ranks and their children, which may be compiling a kernel."""
    total = 0.0
    for note in notes:
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(int(note.stem))
            total += sum(sum(process.cpu_times()[:4]) for process in (rank, *rank.children(recursive=True)))
    return total
