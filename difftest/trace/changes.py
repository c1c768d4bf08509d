"""Changes that give the reference an engine's wrong setting or weight, and what a replay with them measured."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from difftest.trace.replay import Routing, Series

TRIAL_IDS = range(5, 21)
"""The short input on which a config key is tried."""
AMPLIFICATION = 32
"""The factor on the input of each attention and MLP with which a key is also tried. A power of two is exact."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """One change to the reference.

    setting    the point `target` gets `value` for `setting`, in its submodule `holder`
    key        the model is built without the config key `target`
    zero       the parameter `target` becomes zero
    embedding  the parameter `target` becomes the input embeddings
    round      the parameter `target` is rounded to the dtype `value`
    values     the parameter `target` gets the values that the engine holds for the checkpoint tensor `holder`
    skip       the point `target` returns its input
    lora       the update of the module `target` in the adapter `holder` is multiplied by `value`
    """

    kind: Literal["setting", "key", "zero", "embedding", "round", "values", "skip", "lora"]
    target: str
    setting: str = ""
    holder: str = ""
    value: Any = None

    @property
    def id(self) -> str:
        return "|".join((self.kind, self.target, self.setting, self.holder))


@dataclass(kw_only=True)
class ChangedReplay:
    """A second replay of a capture, by a reference that has the engine's wrong settings and weights."""

    reproduced: list[str] = field(default_factory=list)
    """The `Change.id` of each change that the reference could be given."""
    series: list[Series] = field(default_factory=list)
    """The series that differ from those of the first replay."""
    routings: list[Routing] = field(default_factory=list)
    caches_reached: dict[str, list[str]] = field(default_factory=dict)
    """A wrong parameter -> the kinds of cache of its layer that depend on it."""


@dataclass(kw_only=True)
class UnreadKey:
    """A key of config.json that transformers' model code reads, and the engine's does not."""

    key: str
    value: str
    default: str
    """The value that transformers takes if the key is absent. Like `value`, it is text for messages."""
    matters: bool
    """Whether the key changes the reference's logits on `TRIAL_IDS`, with or without amplification."""
    ignored_at: list[str] | None = None
    """Each ``point|side`` at which the engine acts as if the key were absent. None if no output tells."""
    factor: int = 1
    """The factor on the modules' inputs in the run that decided `ignored_at`."""
