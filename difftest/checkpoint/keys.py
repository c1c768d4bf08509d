"""Read and set config values by dotted key, such as ``text_config.head_dim``. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]

_NOT_A_SIZE = re.compile(r"(^|_)(token|tokens)_(id|ids|index)$|^(id2label|label2id)\.")


def leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry that is not a non-empty dict."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def keys_with_value(config: dict[str, Any], value: int) -> list[str]:
    """Return the keys that a size of ``value`` could come from, in config order. Token ids and labels are skipped."""
    return [
        key for key, found in leaves(config) if type(found) is int and found == value and not _NOT_A_SIZE.search(key)
    ]


def with_value(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy of ``config`` in which the dotted ``key`` is set."""
    head, _, rest = key.partition(".")
    return {**config, head: with_value(config.get(head) or {}, rest, value) if rest else value}


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge ``changes`` into a copy of ``base``, recursively. ``changes`` take precedence."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result
