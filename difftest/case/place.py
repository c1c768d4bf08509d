"""Track where a value came from, to name its line in errors and to resolve its relative paths."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from difftest.case.wording import describe, unknown
from difftest.errors import BadUsage

Keys = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "tuple": "a list",
}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}


@dataclass(frozen=True)
class Place:
    """A position in a file, or a flag. ``place / key`` is the position of a child value."""

    origin: str
    """The file's path as shown to the user, or the flag's name."""
    folder: Path = field(default_factory=Path.cwd)
    lines: Mapping[Keys, int] = field(default_factory=dict)
    keys: Keys = ()

    def __truediv__(self, key: str | int) -> Place:
        return replace(self, keys=(*self.keys, key))

    def error(self, problem: str) -> BadUsage:
        """Return an error prefixed with the origin, and with the line of the nearest key that has one."""
        prefixes = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        line = next((self.lines[keys] for keys in prefixes if keys in self.lines), None)
        return BadUsage(f"{self.origin}:{line}: {problem}" if line else f"{self.origin}: {problem}")

    def invalid(self, problem: str) -> BadUsage:
        """Return an error like `error`, which also names the key."""
        names = ".".join(key for key in self.keys if isinstance(key, str))
        return self.error(f"{names}: {problem}" if names else problem)

    def path(self, text: str | Path) -> Path:
        """Return `text` as an absolute path, relative to `folder`."""
        if "\0" in str(text):
            raise self.invalid("a path cannot contain a NUL character.")
        # pathlib's equivalents either follow symbolic links or raise on an unknown "~user".
        return Path(os.path.normpath(self.folder / os.path.expanduser(text)))  # noqa: PTH111

    def mapping(self, value: Any, known: Collection[str]) -> dict[str, Any]:
        """Check that `value` is a mapping with only `known` keys, and return the entries that are not null."""
        if not isinstance(value, dict):
            raise self.invalid(f"expected a mapping of keys to values, found {describe(value)}.")
        for key in value:
            if key not in known:
                raise (self / key).error(unknown("key", key, known))
        return {key: item for key, item in value.items() if item is not None}

    def parse(self, model: type[Model], value: Any) -> Model:
        """Validate `value` as `model`, and report the first error at its line."""
        try:
            return model.model_validate(self.mapping(value, model.model_fields))
        except ValidationError as error:
            first = error.errors()[0]
            raise replace(self, keys=self.keys + first["loc"]).invalid(_problem(first)) from None


def _problem(error: ErrorDetails) -> str:
    kind, context = error["type"], error.get("ctx", {})
    # A bad value under "env" is likely to be NAME=secret, so it is not quoted.
    found = "." if "env" in error["loc"] else f", found {describe(error['input'])}."
    if kind == "value_error":
        return str(context["error"])
    if kind == "missing":
        return "this key is required."
    if kind.endswith("too_short"):
        return "this cannot be empty. Give a value, or leave the key out."
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"expected {words} {context[bound]:g}{found}"
    expected = _EXPECTED.get(kind.partition("_")[0])
    return f"expected {expected}{found}" if expected else f"{error['msg']}{found}"
