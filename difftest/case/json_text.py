"""Refuse duplicate keys in JSON, of which parsers silently keep the last."""

import json
from decimal import Decimal
from typing import Any

from difftest.case.wording import quote


class DuplicateKey(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"duplicate key {quote(key)}. Keep one.")


class StreamedObject(dict[str, Any]):
    """An object that ijson fills. It only notes a duplicate for `plain`, since ijson's C code loses an exception."""

    duplicate: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.duplicate = key
        super().__setitem__(key, value)


def plain(value: Any) -> Any:
    """Return a value from ijson as `loads` would give it."""
    if isinstance(value, StreamedObject):
        if value.duplicate is not None:
            raise DuplicateKey(value.duplicate)
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(plain, value)]
    return float(value) if isinstance(value, Decimal) else value


def loads(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise DuplicateKey(key)
        entries[key] = value
    return entries
