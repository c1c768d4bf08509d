"""The settings that a model's built modules use. `Plan.settings` and `Aligned.settings` hold a `Settings` as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Setting(StrEnum):
    HEADS = "heads"
    """``[query heads, key heads]`` on this rank. The second is None for latent attention."""
    HEAD_SIZE = "head-size"
    WINDOW = "sliding-window"
    """The number of keys that a token attends to, itself included. None means all earlier keys."""
    SCALE = "attention-scale"
    SOFT_CAP = "soft-cap"
    ROTARY = "rotary-table"
    """An index into `Settings.tables`."""
    PAIRS = "rotary-pairs"
    """``halves`` or ``neighbours``."""
    EPSILON = "norm-epsilon"
    ACTIVATION = "activation"
    """The activation function's values at `ACTIVATION_INPUTS`."""
    TOP_K = "routing-top-k"
    SCORING = "routing-scoring"
    RENORMALISED = "routing-renormalisation"
    ROUTED_SCALE = "routing-scale"
    GROUPS = "routing-groups"
    """``[groups kept, groups]``, or None."""
    TIME_STEP = "time-step-limit"
    FINAL_SOFT_CAP = "final-soft-cap"


ACTIVATION_INPUTS = (-4.0, -2.75, -2.0, -1.0, -0.25, 0.25, 1.0, 2.0, 2.75, 4.0)
"""The inputs at which an activation function is sampled.

They are below the limits at which some models clamp, since one implementation may clamp inside the function and the
other outside it.
"""


@dataclass(kw_only=True)
class RotaryTable:
    positions: list[int]
    """The sampled positions, ascending from 1."""
    cos: list[list[float]]
    sin: list[list[float]]
    """[positions, pairs]"""
    dtype: str = "float32"


@dataclass(kw_only=True)
class RotaryCall:
    """The call by which transformers gets a layer's rotary table, to repeat in an engine that runs the same module."""

    attribute: str
    kind: str
    position_axes: list[int]
    """The shape of the position ids, without the token axis."""
    args: list[str] = field(default_factory=list)
    kwargs: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Settings:
    values: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """Point or head -> setting -> the submodule that holds it ("" for the module itself) -> its value."""
    tables: list[RotaryTable] = field(default_factory=list)
    rotary_calls: dict[str, RotaryCall] = field(default_factory=dict)
    magnitudes: dict[str, dict[str, float]] = field(default_factory=dict)
    """Point -> setting -> the RMS of the values that it acted on in a short pass, to gauge a difference's effect."""
    unread: dict[str, list[str]] = field(default_factory=dict)
    """Point ("" for the whole model) -> what could not be read, in sentences."""

    def put(self, point: str, setting: Setting, value: Any, holder: str = "") -> None:
        self.values.setdefault(point, {}).setdefault(setting, {})[holder] = value

    def put_table(self, point: str, table: RotaryTable, holder: str = "") -> None:
        if table not in self.tables:
            self.tables.append(table)
        self.put(point, Setting.ROTARY, self.tables.index(table), holder)

    def has(self, point: str, setting: Setting) -> bool:
        return setting in self.values.get(point, {})


def rotary_positions(max_positions: int | None) -> list[int]:
    """Return the positions at which rotary tables are sampled: each about four times the previous, then the last."""
    last = max((max_positions or 4096) - 1, 1)
    return [*(position for power in range(1, 24, 2) if (position := 2**power - 1) < last), last]


def groups(kept: int | None, count: int | None) -> list[int] | None:
    """Return the value of `Setting.GROUPS`. Keeping every group is the same as having no groups."""
    return [kept, count] if kept and count and kept < count else None
