"""Record which lines of a package run, in this process and in those forked from it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any


def trace_lines(package: Path | None, out: Path) -> None:
    """Append each line to `out` when it first runs, since the process may be killed. With no package, stop tracing."""
    if package is None:
        sys.settrace(None)
        return
    prefix, seen = f"{package}/", set()
    descriptor = os.open(out, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(place)
            os.write(descriptor, f"{place[0].removeprefix(prefix)}:{place[1]}\n".encode())
        return on_line

    sys.settrace(lambda frame, event, argument: on_line if frame.f_code.co_filename.startswith(prefix) else None)


def read_lines(path: Path) -> dict[str, set[int]]:
    """Return the recorded line numbers, by file."""
    lines: dict[str, set[int]] = {}
    for entry in path.read_text(encoding="utf-8").splitlines():
        file, _, line = entry.rpartition(":")
        lines.setdefault(file, set()).add(int(line))
    return lines
