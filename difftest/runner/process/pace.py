"""Follow the progress of a session's job, to renew its time limit and to show how long it will take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from difftest.observe import progress
from difftest.runner.process.progress_bar import ProgressBar

_SAMPLE_SECONDS = 2.0
"""How often the session's processes are looked at, which costs more than looking at its files."""
_LOADING_BYTES = 32 << 20
"""Reading this much from the disk is progress. A process that waits reads next to nothing."""
_COMPILERS = {"cc1", "cc1plus", "cicc", "clang", "clang++", "nvcc", "ptxas"}


class Pace:
    """The time limit of one job, which starts again whenever the job makes progress.

    Progress is a report through `observe.progress`, or a rank moving on to another tensor or module. Before difftest's
    hooks run, and where there are none, it is a compiler's work or reading from the disk. Log lines and CPU time are
    not progress: an engine that waits for ever often prints, or spins.
    """

    def __init__(
        self,
        folder: Path,
        session: int | None,
        seconds: float,
        show: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Start the job's clock. `folder` holds the crash dumps of the process `session` and its descendants."""
        self._folder, self._session, self._seconds, self._show, self._clock = folder, session, seconds, show, clock
        self._renewed = self._sampled = clock()
        self._bar = ProgressBar()
        self._read: int | None = None
        self._compiled: dict[int, float] = {}
        for stale in folder.glob(f"*{progress.SUFFIX}"):
            stale.unlink(missing_ok=True)
        self._seen = self._changes("*.json")

    @property
    def deadline(self) -> float:
        return self._renewed + self._seconds

    def look(self) -> None:
        now, reports = self._clock(), self._changes(f"*{progress.SUFFIX}")
        said = {path: progress.read(path) for path in reports}
        repeating = {path.stem for path, report in said.items() if report.repeating}
        changes = reports | self._changes("*.json")
        moved = any(changed != self._seen.get(path) for path, changed in changes.items() if path.stem not in repeating)
        self._seen = changes
        if now - self._sampled >= _SAMPLE_SECONDS:
            self._sampled, moved = now, self._is_preparing() or moved
        if moved:
            self._renewed = now
        if labelled := [path for path in reports if said[path].doing]:
            latest = said[max(labelled, key=reports.__getitem__)]
            if line := self._bar.line(latest.doing, latest.share, now):
                self._show(line)

    def _changes(self, pattern: str) -> dict[Path, int]:
        found = {}
        for path in self._folder.glob(pattern):
            with contextlib.suppress(OSError):
                found[path] = path.stat().st_mtime_ns
        return found

    def _is_preparing(self) -> bool:
        """Return whether the session has compiled something, or read much from the disk, since the last call."""
        read, compiled = 0, {}
        for process in _family(self._session):
            with contextlib.suppress(psutil.Error, AttributeError):  # not every system counts reads
                if process.name() in _COMPILERS:
                    compiled[process.pid] = sum(process.cpu_times()[:2])
                read += process.io_counters().read_bytes
        compiling = any(used != self._compiled.get(pid) for pid, used in compiled.items())
        loading = self._read is not None and read - self._read >= _LOADING_BYTES
        self._compiled = compiled
        self._read = read if loading or self._read is None else min(read, self._read)
        return compiling or loading


def _family(pid: int | None) -> list[psutil.Process]:
    if pid is not None:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            return [parent, *parent.children(recursive=True)]
    return []
