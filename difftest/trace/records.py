"""Write and read dataclasses as versioned JSON files."""

from __future__ import annotations

import dataclasses
import json
import os
import types
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from difftest.errors import CouldNotTest
from difftest.trace import json_stream

FORMAT = 1
T = TypeVar("T")

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then rename it to `path`. Readers never see a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """Convert one level of a record to JSON types. This is the `default` function for `json.dumps`."""
    if isinstance(value, array):
        return value.tolist()
    # A pydantic model from a case. It is duck-typed because an engine's interpreter may not have pydantic.
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a text or a record with `change` applied to each string."""
    if isinstance(value, str) and not isinstance(value, Enum):
        return change(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return dataclasses.replace(value, **{name: map_text(getattr(value, name), change) for name in names})
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, list | tuple) else value


def dumps(record: Any) -> str:
    return json.dumps({"format": FORMAT, **plain(record)}, default=plain)


def loads(text: str, kind: type[T], source: object) -> T:
    with reading(source):
        content = json.loads(text)
        _check_format(content["format"], source)
        return build(kind, content)


def write(path: Path, record: Any) -> None:
    with atomically(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        file.writelines(json_stream.pieces({"format": FORMAT, **plain(record)}, plain))


def read(path: Path, kind: type[T]) -> T:
    """Read a record. Lists are built an item at a time, since a replay's text is several times its size in memory."""
    hints, fields, version = _hints(kind), {}, None
    with reading(path), path.open(encoding="utf-8") as file:
        for name, value in json_stream.members(file):
            if name == "format":
                _check_format(version := value, path)
            elif name in hints:
                whole = isinstance(value, Iterator) and get_origin(hints[name]) is not list
                fields[name] = build(hints[name], [*value] if whole else value)
        if version is None:
            raise KeyError("format")
        return kind(**fields)


def build(kind: Any, value: Any) -> Any:
    """Convert `value`, parsed from JSON, to the type annotation `kind`. Unknown keys of a dataclass are ignored."""
    return None if value is None else _builder(kind)(value)


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _builder(arguments[0])
    if origin is Sequence:
        return _packed_floats if arguments[0] is float else partial(_packed, "i")
    if origin is list:
        if _builder(arguments[0]) is _unchanged:
            return list
        return lambda items: [build(arguments[0], item) for item in items]
    if origin is dict:
        return lambda items: {key: build(arguments[1], item) for key, item in items.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return lambda value: kind(**{n: build(hint, value[n]) for n, hint in _hints(kind).items() if n in value})
    return kind if isinstance(kind, type) and issubclass(kind, str) else _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _packed(code: str, numbers: list[Any]) -> array[Any]:
    try:
        return array(code, numbers)
    except OverflowError as error:
        raise ValueError(error) from error


def _packed_floats(numbers: list[float]) -> array[float]:
    """Return a float32 array if that is lossless, and a float64 array otherwise."""
    narrow = _packed("f", numbers)
    return narrow if narrow.tolist() == numbers else _packed("d", numbers)


def _check_format(version: int, source: object) -> None:
    if version > FORMAT:
        raise CouldNotTest(f"{source} has format {version}. Upgrade difftest to read it.")


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn an error from parsing `source` into a `CouldNotTest` that says the file is damaged."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CouldNotTest(f"{source} is damaged ({error}). Run the case again.") from error
