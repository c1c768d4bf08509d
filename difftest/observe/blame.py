"""Whose failure an exception is: the engine's, the machine's, or difftest's own."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sysconfig
from pathlib import Path
from types import FrameType, TracebackType

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = ("torch", "numpy", "safetensors", "pydantic")
"""They serve both sides, so what they raise is their caller's."""
_SUBSTITUTE = re.compile(r"difftest\.(engines\.\w+\.)?cpu\b")


def package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    standard = file.startswith(_STANDARD_LIBRARY) and not re.search("(site|dist)-packages", file)
    return standard or file.startswith("<") or package(frame) in _LIBRARIES


def own_statement(error: BaseException) -> TracebackType | None:
    """The statement of difftest's that failed, if one did.

    difftest's frames lie all through an engine's stack, and most only hand the engine's call on.
    """
    if type(error).__name__ == "AcceleratorError" or re.match("(CUDA|HIP) error", str(error)):
        return None  # a kernel's fault surfaces at the next blocking copy, which is mostly the observer's
    entry, caller = error.__traceback__, None
    while entry is not None:
        caller = caller if is_library(entry.tb_frame) else entry
        entry = entry.tb_next
    return caller if caller is not None and is_ours(caller.tb_frame) and not _hands_on(caller) else None


def is_our_bug(error: BaseException) -> bool:
    """A substitute stands in for a kernel, so where torch rejects its tensors, the engine may have passed bad ones."""
    entry = own_statement(error)
    if entry is None:
        return False
    rejected = type(error) in (RuntimeError, IndexError) and not _expression(entry).startswith("raise")
    return not (rejected and _SUBSTITUTE.match(_module(entry.tb_frame)))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _hands_on(entry: TracebackType) -> bool:
    """Whether it was calling a function that it had been given, as a wrapper does."""
    called = re.match(r"(?:await )?(\w+)\(", _expression(entry))
    return called is not None and called[1] in inspect.getargs(entry.tb_frame.f_code).args


def _expression(entry: TracebackType) -> str:
    """The source line, from where the expression in progress starts."""
    code = entry.tb_frame.f_code
    line, _, column, _ = [*code.co_positions()][entry.tb_lasti // 2]
    return linecache.getline(code.co_filename, line or 0).encode()[column or 0 :].decode(errors="replace")
