"""A unit of a hunt's work, which may run on another machine, and what comes of it."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from difftest.case import Setup
from difftest.hunt.ledger import Architecture, Bug


class HuntStage(IntEnum):
    """Every architecture finishes a stage before any begins the next, so a short hunt does what matters most."""

    DEFAULTS = 0
    UNREAD_KEYS = 1
    READ_KEYS = 2
    MORE_VALUES = 3
    PAIRS = 4
    ARGUMENTS = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True, kw_only=True)
class Work:
    """One stage of one model type."""

    model_type: str
    stage: HuntStage
    rows: list[Architecture]
    setups: dict[str, Setup]
    bugs: list[Bug]
    """The ledger's findings for these engines."""
    cases: dict[str, dict[str, Any]]
    """The cases of this type's findings that were last seen on another release, by id."""
    ran_before: Collection[str] = ()
    """The engines of which an earlier release got a verdict on this type."""
    seed: int
    deadline: float
    """The wall-clock time after which nothing more is begun."""

    @property
    def is_late(self) -> bool:
        return time.time() >= self.deadline


@dataclass(frozen=True, kw_only=True)
class Hit:
    """A bug as one type shows it. `case` is None if it was only recognised as one that the ledger has."""

    bug: Bug
    case: dict[str, Any] | None = None
    rows: list[tuple[int, float, float]] = field(default_factory=list)
    """Some positions, with the engine's and transformers' log-probabilities there."""


@dataclass(kw_only=True)
class Outcome:
    rows: list[Architecture] = field(default_factory=list)
    hits: list[Hit] = field(default_factory=list)
    rechecked: dict[str, bool] = field(default_factory=dict)
    """Whether each finding of `Work.cases` is still there. One that could not be tested is left out."""
