"""How an engine speculates, and the shape of a verify step.

A request's rows in a verify step form a tree. Row 0 is the last token that the request has committed, and each other
row is a draft that follows its parent. A tree is given as the index of each row's parent, which is -1 for row 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Method = Literal["ngram", "draft", "eagle", "eagle3", "mtp"]


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """One setup's speculative decoding, from the case's `speculative` key and the setup's `args`."""

    method: Method
    tokens: int
    """The most drafts that a request can accept in one step."""
    rows: int
    """The most rows of one request in a verify step."""
    model: str | None = None
    """The drafter's checkpoint, if it is not the model's own."""
    from_key: bool = False
    """Whether difftest must spell the engine's arguments. Otherwise the setup's `args` have them."""
    built: bool = False
    """Whether difftest made the drafter."""
    tensors: list[str] = field(default_factory=list)
    """The drafter's checkpoint tensors, if they could be listed."""


@dataclass(kw_only=True)
class Acceptance:
    """How the engine's own drafts fared in greedy requests."""

    steps: int = 0
    """Verify steps, counted for each request."""
    drafted: int = 0
    accepted: int = 0


def decode_steps_needed(tokens: int) -> int:
    """Return the decode steps that hold full, partial and no acceptance of `tokens` drafts, and one step after them."""
    return (tokens + 1) + (max(1, tokens // 2) + 1) + 2


def chain(rows: int) -> list[int]:
    """Return the tree in which each row follows the one before it."""
    return list(range(-1, rows - 1))


def path_to(parents: Sequence[int], row: int) -> list[int]:
    """Return the rows from row 0 down to `row`."""
    path = [row]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]


def deepest_path(parents: Sequence[int]) -> list[int]:
    """Return the longest path. Of several it is the last, which is the least likely to be a prefix of the rows."""
    return max((path_to(parents, row) for row in reversed(range(len(parents)))), key=len)


def matching_path(parents: Sequence[int], ids: Sequence[int], wanted: Sequence[int]) -> list[int]:
    """Return the longest path whose drafts are the first tokens of `wanted`. `ids` has each row's token."""
    paths = (path_to(parents, row) for row in range(len(parents)))
    return max((path for path in paths if [ids[row] for row in path[1:]] == wanted[: len(path) - 1]), key=len)
