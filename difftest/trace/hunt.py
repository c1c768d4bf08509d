"""What `difftest hunt` exchanges with the reference and the engines."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

DECODE_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Variation:
    """One change to a tiny checkpoint's config or to an engine's arguments."""

    name: str
    cause: str
    """What it varies. Hits with the same cause in the same file are one bug. ``a/b`` is a special case of ``a``."""
    config: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    key: str | None = None
    """The key that an engine has to read to get it right."""
    first: bool = True
    """Whether it is the first value to try for its cause."""
    undoes: dict[str, Any] | None = None
    """If it turns a feature of the default config off: the default's keys for that feature."""
    only_for_engines: bool = False
    """Whether it is tried although the reference's output stays the same, as for a key that only engines read."""
    crash_cause: str | None = None
    """The cause under which its crashes are merged with those of other variations."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One request's result from a public API."""

    tokens: list[int]
    """The tokens that were generated greedily."""
    prompt: list[float]
    """The log-probability of each token of the prompt but the first. It is empty for a prompt with an image."""
    output: list[float]
    """The log-probability of each of `tokens`."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A built checkpoint, its requests and transformers' answers."""

    folder: str
    ids: list[int]
    image_prompt: str | None = None
    longest: int
    """The tokens of the longest prompt."""
    answers: dict[str, Answer]
    """By request: ``text``, and ``image`` if the model takes one."""
    has_own_code: bool = False
