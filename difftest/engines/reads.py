"""Which files a process opens once a case's patch is loaded. A stored trace holds only while they stay the same."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from difftest.engines.last_words import LOG_VARIABLE

_UNNOTED = ("/site-packages/", "/dist-packages/")
"""These count already."""


def file_for(log: str | Path) -> Path:
    return Path(f"{log}.reads")


@cache
def note_from_now_on() -> None:
    if LOG_VARIABLE not in os.environ:
        return
    notes = os.open(file_for(os.environ[LOG_VARIABLE]), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    seen: set[str] = set()

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY:
            return
        path = str(Path(os.fsdecode(arguments[0])).absolute())
        if "/__pycache__/" in path:
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if path not in seen and not any(folder in path for folder in _UNNOTED):
            seen.add(path)
            os.write(notes, os.fsencode(path) + b"\0")

    sys.addaudithook(hear)


def noted(log: Path) -> set[str]:
    """For the driver."""
    try:
        return set(map(os.fsdecode, file_for(log).read_bytes().split(b"\0")[:-1]))
    except FileNotFoundError:
        return set()


def take(log: Path) -> set[str]:
    """Once the session has ended."""
    found = noted(log)
    file_for(log).unlink(missing_ok=True)
    return found
