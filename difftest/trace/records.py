"""Dataclasses as versioned JSON files."""

from __future__ import annotations

import dataclasses
import json
import os
import types
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from difftest.errors import CouldNotTest

FORMAT = 1
T = TypeVar("T")

_hints = cache(get_type_hints)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields the path to write to. Readers see `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def dumps(record: Any) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)})


def loads(text: str, kind: type[T], source: object) -> T:
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise CouldNotTest(f"{source} has format {content['format']}. Upgrade difftest to read it.")
        return build(kind, content)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CouldNotTest(f"{source} is damaged ({error}). Run the case again.") from error


def write(path: Path, record: Any) -> None:
    with atomically(path) as partial:
        partial.write_text(dumps(record), encoding="utf-8")


def read(path: Path, kind: type[T]) -> T:
    return loads(path.read_text(encoding="utf-8"), kind, path)


def build(kind: Any, value: Any) -> Any:
    """`value`, parsed from JSON, as an instance of the annotation `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return None
    if origin in (Union, types.UnionType):
        return build(arguments[0], value)
    if origin is list:
        return [build(arguments[0], item) for item in value]
    if origin is dict:
        return {key: build(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: build(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    return kind(value) if isinstance(kind, type) and issubclass(kind, str) else value
