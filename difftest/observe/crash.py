"""Describe an exception: its root cause, its frame, and the module and tensors being loaded or run."""

from __future__ import annotations

import linecache
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from difftest.errors import DifftestError, RefusedDtype, Unreadable, is_exhaustion
from difftest.findings import Phase
from difftest.observe import blame, machine_faults
from difftest.observe.crash_dump import CrashDump
from difftest.registry import TRACE_VARIABLE
from difftest.trace import records
from difftest.trace.capture import Crash

_MAX_TEXT = 600
_REJECTIONS = {"VLLMValidationError", "ValidationError", "TemplateError"}
"""The exceptions with which the engines, pydantic and a chat template reject a request."""

Frames = list[tuple[FrameType, int]]
"""Frames with their line numbers, outermost first."""


@dataclass
class CrashContext:
    """What this process is doing, kept up to date so that a failure can be described."""

    package: str | None = None
    during: Literal["load", "processor", "run"] = "load"
    model: Any = None
    module: Any = None
    """The innermost observed module that is running."""
    tensor: str | None = None
    tensors_of: Callable[[Any], list[str]] = field(default=lambda module: [])
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None
    crash_dump: CrashDump | None = None
    _names: dict[int, str] = field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self.crash_dump is not None:
            self.crash_dump.note(self._current_state())

    def applied_to(self, crash: Crash) -> Crash:
        step: dict[str, Any] = {"phase": self.phase, "input": self.input, "position": self.position}
        return replace(crash, time=time.time(), during=self.during, tensor=self.tensor, **step)

    def _current_state(self) -> Crash:
        crash = self.applied_to(Crash(kind="killed", exception=""))
        if self.module is not None and self.model is not None:
            if id(self.module) not in self._names:
                self._names.update({id(module): name for name, module in self.model.named_modules()})
            crash.module, crash.module_class = self._names.get(id(self.module)), type(self.module).__name__
        return crash


crash_context = CrashContext()


@contextmanager
def reported() -> Iterator[None]:
    """Write any exception to a crash file, because an engine's subprocess tells its parent only that it died."""
    try:
        yield
    except Exception as error:
        _write(describe(error))
        raise


def reporting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `original` under `reported`. Pass this function to `wrap`."""
    with reported():
        return original(*args, **kwargs)


def dump_when_hung() -> None:
    """Enable crash dumps, so that the driver can locate this process even if it is killed or stuck in a kernel."""

    def answer(frame: FrameType | None) -> None:
        _write(_locate(Crash(kind="hung", exception=""), [*traceback.walk_stack(frame)][::-1]))

    crash_context.crash_dump = CrashDump(answer)


def _write(crash: Crash) -> None:
    path = Path(os.environ[TRACE_VARIABLE], f"crash-{os.getpid()}.json")
    if not path.exists():
        records.write(path, crash)


def describe(error: BaseException) -> Crash:
    """Return the `Crash` for an exception. Failures of difftest or of the machine get the kind "could-not-test"."""
    chain = [error]
    while (cause := _cause(chain[-1])) is not None and cause not in chain:
        chain.append(cause)
    ours = next((link for link in chain if isinstance(link, DifftestError)), None)
    if ours is not None:
        crash = Crash(kind="could-not-test", time=time.time(), exception=str(ours))
        if isinstance(ours, RefusedDtype):
            return replace(crash, cause="refused-dtype")
        return replace(crash, cause="unreadable") if isinstance(ours, Unreadable) else crash

    # A process pool's cause is only the text of a traceback.
    root = next((link for link in reversed(chain) if link.__traceback__ is not None), error)
    crash = Crash(
        exception=_summary(root),
        exception_type=type(root).__name__,
        raised_as=None if root is error else _summary(error),
        source=_statement(root),
        attribute=root.name if isinstance(root, AttributeError) else None,
    )
    crash = _locate(crash, [step for link in chain for step in traceback.walk_tb(link.__traceback__)])
    if crash.during == "load" and crash.tensor is None and crash_context.model is not None:
        with suppress(Exception):
            _add_module_named(crash, str(root))
    if any(map(is_exhaustion, chain)):
        return replace(crash, kind="could-not-test", exception=f"Out of memory or disk: {crash.exception}")
    if machines := machine_faults.attributed(crash, machine_faults.text_of(chain)):
        return machines
    if (own := blame.difftest_statement(root)) is not None:
        crash.frame, crash.engine_frame = _place(own.tb_frame, own.tb_lineno), crash.frame
    if crash.during != "load" and _REJECTIONS & {kind.__name__ for link in chain for kind in type(link).__mro__}:
        # An adapter builds a request with the engine's classes, so their validation can raise in difftest's frame.
        return replace(crash, kind="raised" if own is None else "could-not-test", cause="invalid-request")
    if blame.is_our_bug(root):
        return replace(crash, kind="could-not-test", exception=f"difftest itself failed: {crash.exception}")
    return crash if own is None else replace(crash, cause="substitute")


def _cause(error: BaseException) -> BaseException | None:
    """Return the exception's cause, or None.

    Without `raise ... from`, the caught exception counts if the handler's frame raised the new one with a `raise`
    statement. An exception that an unrelated fallback had caught does not count.
    """
    context = error.__context__
    if error.__cause__ is not None or error.__suppress_context__ or context is None or not context.__traceback__:
        return error.__cause__
    raising = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    translated = raising == [context.__traceback__.tb_frame] and (_statement(error) or "").startswith("raise")
    return context if translated else None


def _locate(crash: Crash, frames: Frames) -> Crash:
    """Return `crash` with the frame, the module and the tensor shapes at which it happened."""
    relevant = [(frame, line) for frame, line in frames if not (blame.is_library(frame) or blame.is_ours(frame))]
    # In a process that the engine spawned the package is not set, but the stack starts in that package.
    package = crash_context.package or next((blame.package(frame) for frame, _ in relevant), None)
    engine = [(frame, line) for frame, line in relevant if blame.package(frame) == package]
    crash = crash_context.applied_to(crash)
    crash.frame = _place(*(relevant or frames)[-1]) if frames else None
    crash.engine_frame = _place(*engine[-1]) if engine and engine[-1] != relevant[-1] else None
    if "torch" in sys.modules:
        with suppress(Exception):  # an error from a half-built module or tensor must not hide the exception
            crash.shapes = _shapes(relevant[-1][0].f_locals) if relevant else {}
            innermost_first = [frame for frame, _ in reversed(frames) if not blame.is_ours(frame)]
            (_add_module_being_built if crash_context.model is None else _add_module)(crash, innermost_first)
    return crash


def short_path(file: str) -> str:
    """Return a source file's path relative to `sys.path`, which is the same on every machine."""
    path = Path(file)
    roots = [Path(entry) for entry in sys.path if entry and path.is_relative_to(entry)]
    return str(path.relative_to(max(roots, key=lambda root: len(root.parts)))) if roots else path.name


def _summary(error: BaseException) -> str:
    text = str(error).strip()
    text = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _statement(error: BaseException) -> str | None:
    """Return the source of the failing statement in the reported frame. A line inside torch would say little."""
    entries = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False)
    own = blame.difftest_statement(error)
    relevant = [
        summary
        for (frame, _), summary in entries
        if not blame.is_library(frame) and (own is not None or not blame.is_ours(frame))
    ]
    if not relevant or (last := relevant[-1]).lineno is None:
        return None
    numbers = range(last.lineno, (last.end_lineno or last.lineno) + 1)
    return " ".join(linecache.getline(last.filename, number).strip() for number in numbers)[:_MAX_TEXT] or None


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_qualname}, {short_path(frame.f_code.co_filename)}:{line}"


def _shapes(values: dict[str, Any]) -> dict[str, str]:
    import torch

    return {
        name: f"{list(value.shape)} {str(value.dtype).removeprefix('torch.')}"
        for name, value in values.items()
        if torch.is_tensor(value)
    }


def _add_module(crash: Crash, innermost_first: list[FrameType]) -> None:
    names = {id(module): (name, module) for name, module in crash_context.model.named_modules() if name}
    owners = {id(p): entry for entry in names.values() for p in entry[1].parameters(recurse=False)}
    for frame in innermost_first:
        values = [*frame.f_locals.values()]
        held = [names[id(value)] for value in values if id(value) in names]
        held = held or [owners[id(value)] for value in values if id(value) in owners]
        if held:
            crash.module, module = max(held, key=lambda entry: entry[0].count("."))
            crash.module_class = type(module).__name__
            crash.module_tensors = crash_context.tensors_of(module)
            crash.shapes |= _shapes({f"its {name}": p for name, p in module.named_parameters(recurse=False)})
            return


def _add_module_named(crash: Crash, text: str) -> None:
    """Name the module of the first parameter that the exception lists, such as one of several that were not loaded.

    Such a check runs after a loop over the whole model, so its frame's variables hold an unrelated module.
    """
    words = set(re.findall(r"[\w.]*\w", text))
    for name, _ in crash_context.model.named_parameters():
        if name in words and (owner := name.rpartition(".")[0]):
            module = crash_context.model.get_submodule(owner)
            crash.module, crash.module_class = owner, type(module).__name__
            crash.module_tensors, crash.shapes = crash_context.tensors_of(module), {}
            return


def _add_module_being_built(crash: Crash, innermost_first: list[FrameType]) -> None:
    """Name the module under construction. It is in no tree yet, but engines pass its name as `prefix`."""
    import torch

    for frame in innermost_first:
        module, name = frame.f_locals.get("self"), frame.f_locals.get("prefix")
        if isinstance(module, torch.nn.Module) and isinstance(name, str) and name:
            crash.module, crash.module_class = name, type(module).__name__
            return
