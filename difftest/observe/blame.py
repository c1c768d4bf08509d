"""Decide whether an exception comes from the engine or from difftest's code."""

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
"""Libraries that both sides use. An exception from one of them is attributed to its caller."""
_SUBSTITUTE = re.compile(r"difftest\.(engines\.\w+\.)?cpu\b")


def package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    standard = file.startswith(_STANDARD_LIBRARY) and not re.search("(site|dist)-packages", file)
    return standard or file.startswith("<") or package(frame) in _LIBRARIES


def difftest_statement(error: BaseException) -> TracebackType | None:
    """Return the traceback entry of the difftest statement that raised `error`, or None if it is not difftest's.

    difftest's frames appear throughout an engine's stack, but most are wrappers that only forward the engine's call.
    """
    if type(error).__name__ == "AcceleratorError" or re.match("(CUDA|HIP) error", str(error)):
        return None  # a kernel's fault surfaces at the next blocking copy, which is usually the probe's
    entry, caller = error.__traceback__, None
    while entry is not None:
        caller = caller if is_library(entry.tb_frame) else entry
        entry = entry.tb_next
    return caller if caller is not None and is_ours(caller.tb_frame) and not _is_forwarding(caller) else None


def is_our_bug(error: BaseException) -> bool:
    """Return whether `error` is a bug in difftest.

    If torch rejects the tensors inside a substitute, the engine may have passed bad ones, so that does not count.
    """
    entry = difftest_statement(error)
    if entry is None:
        return False
    rejected = type(error) in (RuntimeError, IndexError) and not _expression(entry).startswith("raise")
    return not (rejected and _SUBSTITUTE.match(_module(entry.tb_frame)))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_forwarding(entry: TracebackType) -> bool:
    """Return whether the frame was calling a function passed in as an argument, as a wrapper does."""
    called = re.match(r"(?:await )?(\w+)\(", _expression(entry))
    return called is not None and called[1] in inspect.getargs(entry.tb_frame.f_code).args


def _expression(entry: TracebackType) -> str:
    """Return the source line, starting at the expression that was being evaluated."""
    code = entry.tb_frame.f_code
    line, _, column, _ = [*code.co_positions()][entry.tb_lasti // 2]
    return linecache.getline(code.co_filename, line or 0).encode()[column or 0 :].decode(errors="replace")
