"""Phrases that several checks share."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import Any

from difftest.checkpoint.patterns import by_pattern, filled, numbers
from difftest.trace.ranges import ranges

_MAX_SHOWN = 6


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Collection[str], most: int = _MAX_SHOWN) -> str:
    """Join the first ``most`` items, and say how many more there are."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(list(items)[:most]) + rest


def tensors(names: Iterable[str]) -> str:
    """List names compactly, grouped by pattern: ``model.layers.{0-3}.mlp.up_proj.weight``."""
    return some([_braced(starred, group) for starred, group in by_pattern(names).items()])


def shape(sizes: Iterable[int | None]) -> str:
    return f"[{', '.join('packed' if size is None else str(size) for size in sizes)}]"


def value(content: Any) -> str:
    text = json.dumps(content, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def edit(key: str, content: Any, stated: bool) -> str:
    """Return an instruction such as "add `head_dim: 128` under `text_config`", with "set" if the key is ``stated``."""
    section, _, name = key.rpartition(".")
    where = f" under `{section}`" if section else ""
    return f"{'set' if stated else 'add'} `{name}: {value(content)}`{where}"


def _braced(starred: str, names: list[str]) -> str:
    columns = zip(*(numbers(name) for name in names), strict=True)
    return filled(starred, (_ranges(sorted(set(column))) for column in columns))


def _ranges(values: list[int]) -> str:
    runs = ranges(values)
    text = ",".join(runs[:8]) + (",..." if len(runs) > 8 else "")
    return text if len(values) == 1 else f"{{{text}}}"
