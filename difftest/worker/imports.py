"""Record which files a worker opens while it imports its engine. Under `--watch`, a change to one restarts it."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from difftest.registry import WATCH_VARIABLE
from difftest.trace import records


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Write the list to the file that the driver names, if it names one.

    `sys.modules` alone is not enough: it lacks a module whose import failed, and the engine may have ignored that.
    """
    if WATCH_VARIABLE not in os.environ:
        yield
        return
    opened: list[Any] = []
    active = True

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event == "open":
            opened.append(arguments[0])

    sys.addaudithook(audit_hook)
    yield
    active = False  # a hook cannot be removed
    # Only `sys.modules` has compiled extensions, and what was imported before this block.
    opened += [object.__getattribute__(module, "__dict__").get("__file__") for module in _modules()]
    paths = {_source(os.fsdecode(name)) for name in opened if isinstance(name, str | bytes | os.PathLike)}
    with records.atomically(Path(os.environ[WATCH_VARIABLE])) as partial:
        partial.write_text(json.dumps(sorted(paths)), encoding="utf-8")


def _modules() -> list[Any]:
    return [module for module in [*sys.modules.values()] if issubclass(type(module), type(sys))]


def _source(path: str) -> str:
    with contextlib.suppress(ValueError):
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return os.path.abspath(path)  # noqa: PTH100 (links are not resolved)
