"""Decide what a change to a file makes stale."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterable
from pathlib import Path

from difftest.watch.files import Change


def outdates_worker(changes: Iterable[Change], imported: set[str] | None) -> bool:
    """Return whether a worker must restart. It survives only edits to Python files that it never opened.

    A new or a removed file counts, because an engine lists its folders at import to find its parts.
    """
    return any(imported is None or c.path in imported or not (c.edited and c.path.endswith(".py")) for c in changes)


def remove_bytecode(path: Path) -> None:
    """Remove a changed file's bytecode. Python would reuse it after an edit of the same size within the same second."""
    if path.suffix == ".py":
        prefix = os.environ.get("PYTHONPYCACHEPREFIX")
        folder = Path(prefix, *path.parent.parts[1:]) if prefix else path.parent / "__pycache__"
        for compiled in folder.glob(f"{glob.escape(path.stem)}.*.pyc"):
            with contextlib.suppress(OSError):
                compiled.unlink()
