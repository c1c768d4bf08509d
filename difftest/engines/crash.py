"""Turn an exception into its root, its frame, and the module and tensors that were in hand."""

from __future__ import annotations

import errno
import faulthandler
import linecache
import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from difftest.engines import TRACE_VARIABLE
from difftest.errors import DifftestError
from difftest.findings import Phase
from difftest.trace import records
from difftest.trace.capture import Crash

_OURS = str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MAX_TEXT = 600


@dataclass
class Circumstances:
    """What this process is doing, kept up to date for the moment that it fails."""

    package: str | None = None
    during: Literal["load", "processor", "run"] = "load"
    model: Any = None
    tensor: str | None = None
    tensors_of: Callable[[Any], list[str]] = field(default=lambda module: [])
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None


circumstances = Circumstances()


@contextmanager
def reported() -> Iterator[None]:
    """An engine's subprocess tells its parent only that it died, so the facts go to a file first."""
    try:
        yield
    except Exception as error:
        _write(describe(error))
        raise


def answer_when_hung() -> None:
    """Once its time is up, the driver sends SIGUSR1. The stack goes to the log even from inside a kernel."""

    def answer(number: int, frame: FrameType | None) -> None:
        crash = _locate(Crash(kind="hung", exception=""), [*traceback.walk_stack(frame)][::-1])
        _write(crash)

    if threading.current_thread() is threading.main_thread():
        faulthandler.unregister(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, answer)
        faulthandler.register(signal.SIGUSR1, chain=True)


def _write(crash: Crash) -> None:
    path = Path(os.environ[TRACE_VARIABLE], f"crash-{os.getpid()}.json")
    if not path.exists():
        records.write(path, crash)


def reporting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`reported`, as a wrapper."""
    with reported():
        return original(*args, **kwargs)


def describe(error: BaseException) -> Crash:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    ours = next((link for link in chain if isinstance(link, DifftestError)), None)
    if ours is not None:
        return Crash(kind="could-not-test", time=time.time(), exception=str(ours))

    root = chain[-1]
    frames = [step for link in chain for step in traceback.walk_tb(link.__traceback__)]
    crash = Crash(
        kind="could-not-test" if any(map(is_exhaustion, chain)) or _is_our_bug(frames) else "raised",
        exception=_summary(root),
        raised_as=None if root is error else _summary(error),
        source=_statement(root),
        attribute=root.name if isinstance(root, AttributeError) else None,
    )
    return _locate(crash, frames)


def _locate(crash: Crash, frames: list[tuple[FrameType, int]]) -> Crash:
    """`frames`: outermost first."""
    telling = [(frame, line) for frame, line in frames if not _is_plumbing(frame)]
    engine = [(frame, line) for frame, line in telling if _package(frame) == circumstances.package]
    crash.time, crash.during, crash.tensor = time.time(), circumstances.during, circumstances.tensor
    crash.phase, crash.input, crash.position = circumstances.phase, circumstances.input, circumstances.position
    crash.frame = _place(*(telling or frames)[-1]) if frames else None
    crash.engine_frame = _place(*engine[-1]) if engine and engine[-1] != telling[-1] else None
    if "torch" in sys.modules:
        _add_what_was_in_hand(crash, [frame for frame, _ in reversed(frames)], [frame for frame, _ in telling[-1:]])
    return crash


def short_path(file: str) -> str:
    """A source file from its package down, the same on every machine."""
    path = Path(file)
    roots = [Path(entry) for entry in sys.path if entry and path.is_relative_to(entry)]
    return str(path.relative_to(max(roots, key=lambda root: len(root.parts)))) if roots else path.name


def _summary(error: BaseException) -> str:
    text = str(error).strip()
    text = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _statement(error: BaseException) -> str | None:
    last = next(iter(traceback.extract_tb(error.__traceback__)[-1:]), None)
    if last is None or last.lineno is None:
        return None
    numbers = range(last.lineno, (last.end_lineno or last.lineno) + 1)
    return " ".join(linecache.getline(last.filename, number).strip() for number in numbers)[:_MAX_TEXT] or None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_plumbing(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return standard or file.startswith((_OURS, "<")) or _package(frame) in ("torch", "pydantic")


def _is_our_bug(frames: list[tuple[FrameType, int]]) -> bool:
    """Raised by a statement of difftest's own, other than one that hands a call on to the engine or to torch."""
    if not frames:
        return False
    frame = frames[-1][0]
    passes_on = frame.f_code.co_name in ("__torch_dispatch__", "wrapper") or "original" in frame.f_code.co_varnames
    return frame.f_code.co_filename.startswith(_OURS) and not passes_on and "cpu" not in frame.f_globals["__name__"]


def is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT)
    # torch's CPU allocator and safetensors raise no type of their own for these.
    texts = (os.strerror(errno.ENOMEM), os.strerror(errno.ENOSPC), "CUDA error: out of memory")
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(text in str(error) for text in texts)


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_qualname}, {short_path(frame.f_code.co_filename)}:{line}"


def _add_what_was_in_hand(crash: Crash, innermost_first: list[FrameType], raising: list[FrameType]) -> None:
    import torch

    def shape(tensor: torch.Tensor) -> str:
        return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"

    for frame in raising:
        crash.shapes = {name: shape(value) for name, value in frame.f_locals.items() if torch.is_tensor(value)}
    model = circumstances.model
    if model is None:
        return
    names = {id(module): (name, module) for name, module in model.named_modules() if name}
    owners = {id(p): entry for entry in names.values() for p in entry[1].parameters(recurse=False)}
    for frame in innermost_first:
        values = frame.f_locals.values()
        held = [names[id(value)] for value in values if id(value) in names]
        held = held or [owners[id(value)] for value in values if id(value) in owners]
        if held and not frame.f_code.co_filename.startswith(_OURS):
            crash.module, module = max(held, key=lambda entry: entry[0].count("."))
            crash.module_class = type(module).__name__
            crash.module_tensors = circumstances.tensors_of(module)
            crash.shapes |= {f"its {name}": shape(p) for name, p in module.named_parameters(recurse=False)}
            return
