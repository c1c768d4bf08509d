"""Which files a process opens once a case's patch is loaded. A stored trace holds only while they stay the same."""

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
"""The interpreter's own count already."""
_PATCH_MODULE = "difftest_patch"


def file_for(log: str | Path) -> Path:
    return Path(f"{log}.reads")


@cache
def note_from_now_on() -> None:
    """A folder that the patch lists is noted with a slash at its end."""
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

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" or (event == "open" and not arguments[2] & os.O_WRONLY):
            note(arguments[0])
        elif event == "import":
            note(arguments[1])  # given only for a compiled extension
        elif event in ("os.listdir", "os.scandir") and _listed_by_patch():
            note("." if arguments[0] is None else arguments[0], "/")

    sys.addaudithook(hear)
    _overhear_safetensors(note)


def _listed_by_patch() -> bool:
    """Not by an engine or an import, which list folders whose other files come and go."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if frame.f_globals.get("__name__") == _PATCH_MODULE:
            return True
        frame = frame.f_back
    return False


def _overhear_safetensors(note: Callable[[Any], None]) -> None:
    """It opens files in compiled code, which raises no audit event."""
    with contextlib.suppress(ImportError):
        unheard = importlib.import_module("safetensors").safe_open

        class Overheard:
            """A class, since other modules name `safe_open` in annotations."""

            def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
                note(filename)
                return unheard(filename, *arguments, **options)

        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            if name in sys.modules:
                vars(sys.modules[name])["safe_open"] = Overheard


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
