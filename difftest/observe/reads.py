"""Record which files a process opens once a case's patch is loaded. A change to one invalidates the stored trace."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from difftest.observe.crash_dump import LOG_VARIABLE

_INSTALLED = ("/site-packages", "/dist-packages")
"""Folders of installed packages, which the store's key already covers."""
_PATCH_MODULE = "difftest_patch"


def file_for(log: str | Path) -> Path:
    return Path(f"{log}.reads")


@cache
def note_from_now_on() -> None:
    """Start recording the files that this process reads. A folder that the patch lists gets a trailing slash."""
    if LOG_VARIABLE not in os.environ:
        return
    notes = os.open(file_for(os.environ[LOG_VARIABLE]), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    counted = tuple(f"{entry}/" for entry in sys.path if entry.endswith(_INSTALLED))
    seen: set[str] = set()

    def note(name: Any, end: str = "") -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return  # a descriptor
        path = str(Path(os.fsdecode(name)).absolute()).removesuffix("/") + end
        if "/__pycache__/" in path:
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if path not in seen and not path.startswith(counted):
            seen.add(path)
            os.write(notes, os.fsencode(path) + b"\0")

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" or (event == "open" and not arguments[2] & os.O_WRONLY):
            note(arguments[0])
        elif event == "import":
            note(arguments[1])  # given only for a compiled extension
        elif event in ("os.listdir", "os.scandir") and _listed_by_patch():
            note("." if arguments[0] is None else arguments[0], "/")

    sys.addaudithook(audit_hook)
    _audit_safetensors(note)


def _listed_by_patch() -> bool:
    """Return whether the patch is listing the folder. Engines and imports list folders with unrelated files."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if frame.f_globals.get("__name__") == _PATCH_MODULE:
            return True
        frame = frame.f_back
    return False


def _audit_safetensors(note: Callable[[Any], None]) -> None:
    """Record the files that safetensors opens. It opens them in compiled code, which raises no audit event."""
    with contextlib.suppress(ImportError):
        safe_open = importlib.import_module("safetensors").safe_open

        class AuditedOpen:
            """A replacement for `safe_open`. It is a class because other modules use that name in annotations."""

            def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
                note(filename)
                return safe_open(filename, *arguments, **options)

        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            if name in sys.modules:
                vars(sys.modules[name])["safe_open"] = AuditedOpen


def noted(log: Path) -> set[str]:
    """Return the paths recorded so far. The driver calls this."""
    try:
        return set(map(os.fsdecode, file_for(log).read_bytes().split(b"\0")[:-1]))
    except FileNotFoundError:
        return set()


def take(log: Path) -> set[str]:
    """Return the recorded paths and delete their file. Call this after the session has ended."""
    found = noted(log)
    file_for(log).unlink(missing_ok=True)
    return found
