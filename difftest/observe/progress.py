"""Tell the driver that a job is getting on. That renews the job's time limit, and moves its progress bar.

Each process writes ``PID.progress`` beside its crash dumps. Outside a session, nothing is written.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from difftest.observe.crash_dump import LOG_VARIABLE, folder_for

SUFFIX = ".progress"
_LENGTH = 256
"""Reports are padded to this length, so that one write replaces the last without emptying the file."""
_BEAT_SECONDS = 1.0
_last_beat = 0.0

Item = TypeVar("Item")


@dataclass(frozen=True)
class Progress:
    doing: str = ""
    share: float = 0.0
    """How much of it is done, from 0 to 1."""
    repeating: bool = False
    """Whether the process is doing again what it has done before, which is no progress however busy it is."""


def report(doing: str, share: float, *, repeating: bool = False) -> None:
    with contextlib.suppress(OSError):  # a full disk is reported by whatever needs the disk
        if path := _own_file():
            text = json.dumps(asdict(Progress(doing, share, repeating))).encode().ljust(_LENGTH)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb", buffering=0) as file:
                file.write(text)


def beat() -> None:
    """Report progress without saying how much. This is cheap enough for an inner loop."""
    global _last_beat
    if (now := time.monotonic()) - _last_beat >= _BEAT_SECONDS:
        _last_beat = now
        with contextlib.suppress(OSError):
            if path := _own_file():
                path.touch()


def counted(doing: str, items: Iterable[Item], total: int) -> Iterator[Item]:
    """Yield `items`, and report each as done when the next is asked for. `total` may be an estimate."""
    for done, item in enumerate(items):
        report(doing, done / max(total, done + 1))
        yield item


def read(path: Path) -> Progress:
    with contextlib.suppress(OSError, ValueError):
        return Progress(**json.loads(path.read_bytes()))
    return Progress()


class Positions:
    """The progress of an engine through a job's inputs: how far the model has got in each."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._repeating = max(1, total), 0, False
        self._reached: dict[str, int] = {}

    def step(self, ends: Iterable[tuple[str, int]]) -> None:
        """Report a step, given each request with its length after the step."""
        before = self._done
        for request, end in ends:
            if (gain := end - self._reached.get(request, 0)) > 0:
                self._reached[request], self._done = end, self._done + gain
        # A scheduler that preempts and recomputes a request for ever runs the model all the time.
        if self._done > before or not self._repeating:
            self._repeating = self._done == before
            report("running", min(1.0, self._done / self._total), repeating=self._repeating)


def _own_file() -> Path | None:
    if LOG_VARIABLE not in os.environ:
        return None
    (folder := folder_for(os.environ[LOG_VARIABLE])).mkdir(exist_ok=True)
    return folder / f"{os.getpid()}{SUFFIX}"
