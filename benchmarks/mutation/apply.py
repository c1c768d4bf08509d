"""Apply a mutant in memory. This runs in the engine's interpreter, and edits no file of the engine."""

from __future__ import annotations

import builtins
import gc
import importlib
import linecache
import marshal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from benchmarks.mutation.operators import MARKER, Edit

_MAX_WRAPPERS = 10
"""How many references are followed from a function's name to the function, through decorators and hooks."""


@dataclass(frozen=True)
class Compiled:
    """A mutated function, in a form that can be sent to a process of the same interpreter."""

    module: str
    source: str
    code: bytes
    reached: str
    """The file to create once the mutated code runs."""

    @classmethod
    def of(cls, module: str, edit: dict[str, Any], reached: str) -> Compiled:
        change, file = Edit(**edit), str(importlib.import_module(module).__file__)
        source = change.applied_to(Path(file).read_text(encoding="utf-8"))
        code = next(
            code
            for code in _nested(compile(source, file, "exec", dont_inherit=True))
            if code.co_qualname == change.function and any(line == change.line for line in _lines(code))
        )
        return cls(module, source, marshal.dumps(code), reached)

    def install(self) -> None:
        """Replace the function's code.

        The function object stays the same, so the change shows wherever the function was imported, bound or wrapped,
        and in every process that is forked later.
        """
        code = marshal.loads(self.code)
        function = _find(importlib.import_module(self.module), code)
        function.__code__ = code
        setattr(builtins, MARKER, cache(Path(self.reached).touch))
        # Triton's interpreter compiles a kernel from its source, and keeps the result.
        lines = self.source.splitlines(keepends=True)
        linecache.cache[code.co_filename] = (len(self.source), None, lines, code.co_filename)
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            interpreter.InterpretedFunction.rewritten_fn.pop(function, None)


def install(module: str, edit: dict[str, Any], reached: str) -> None:
    """Apply a mutant. This is a job for a difftest session, before it starts its engine."""
    Compiled.of(module, edit, reached).install()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _lines(code: CodeType) -> Iterator[int | None]:
    return (line for inner in _nested(code) for _, _, line in inner.co_lines())


def _find(module: ModuleType, code: CodeType) -> FunctionType:
    """Return the live function that `code` is a new version of."""
    owner: Any = module
    for name in code.co_qualname.split("."):
        owner = vars(owner)[name]
    level, seen = [owner], set()
    for _ in range(_MAX_WRAPPERS):
        for item in level:
            if type(item) is FunctionType and _place(item.__code__) == _place(code):
                return item
        seen |= set(map(id, level))
        level = [item for item in gc.get_referents(*level) if id(item) not in seen and not _is_namespace(item)]
    raise LookupError(f"{code.co_qualname} of {module.__name__} is not behind its name.")


def _place(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _is_namespace(item: object) -> bool:
    return issubclass(type(item), type | ModuleType) or (type(item) is dict and "__spec__" in item)
