"""Tensor name patterns, in which ``*`` replaces layer and expert numbers. Imports no torch."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def pattern(name: str) -> str:
    """Return a name's pattern: ``model.layers.3.mlp.up_proj.weight`` gives ``model.layers.*.mlp.up_proj.weight``."""
    return _NUMBER.sub("*", name)


def numbers(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]


def filled(starred: str, values: Iterable[int | str]) -> str:
    """Replace each ``*`` of a pattern with the next of ``values``."""
    for value in values:
        starred = starred.replace("*", str(value), 1)
    return starred


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared numerically, so that layer 2 comes before layer 10."""
    return sorted(names, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(9), name))


def by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in in_order(names):
        groups[pattern(name)].append(name)
    return dict(groups)
