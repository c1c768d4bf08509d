"""Pair up the two sides' settings, and estimate the effect of each difference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from difftest.judge.settings import rotary
from difftest.trace.plan import Plan
from difftest.trace.settings import ACTIVATION_INPUTS, Setting, Settings

_SEVERAL_IN_A_MODULE = (Setting.EPSILON, Setting.ACTIVATION)
_SAME_NUMBER, _SAME_CURVE = 1e-4, 2e-5
_ACTIVATIONS = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x / (1 + math.exp(-1.702 * x)),
    "relu": lambda x: max(x, 0.0),
    "relu2": lambda x: max(x, 0.0) ** 2,
}


@dataclass(frozen=True)
class Pair:
    """One setting of one module, on both sides."""

    point: str
    setting: Setting
    holder: str
    """The submodule of the reference's module that holds the setting, or "" for the module itself."""
    reference: Any
    engine: Any
    same: bool
    shown: tuple[str, str]
    """The reference's value and the engine's, formatted for messages."""


def compare(point: str, setting: Setting, sides: tuple[Settings, Settings], plan: Plan, ranks: int) -> Iterator[Pair]:
    """Yield the pairs for one setting of one point, omitting values that have no counterpart in the engine."""
    ours, theirs = (side.values.get(point, {}).get(setting, {}) for side in sides)
    for holder, reference, engine in _matched(setting, ours, theirs):
        if setting is Setting.ROTARY:
            reference, engine = sides[0].tables[reference], sides[1].tables[engine]
            same, shown = rotary.compare(reference, engine, plan.dtype)
        else:
            if setting is Setting.HEADS:
                engine = _unsharded(reference, engine, ranks)
            same = _same(setting, reference, engine, plan.max_positions)
            shown = in_words(setting, reference), in_words(setting, engine)
        yield Pair(point, setting, holder, reference, engine, same, shown)


def _matched(setting: Setting, ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield (holder, reference's value, engine's value). Several holders are matched by name, and then by value."""
    if setting not in _SEVERAL_IN_A_MODULE:
        yield from (("", reference, engine) for reference in ours.values() for engine in theirs.values())
        return
    yield from ((name, ours[name], theirs[name]) for name in ours if name in theirs)
    left = sorted((name for name in ours if name not in theirs), key=lambda name: ours[name])
    spare = sorted(value for name, value in theirs.items() if name not in ours)
    if len(left) == len(spare):
        yield from ((name, ours[name], value) for name, value in zip(left, spare, strict=True))
        return
    for name in left:  # one side has fused several, or holds one that the other lacks
        alike = [value for value in spare if _same(setting, ours[name], value, None)]
        if alike or (spare and spare[0] == spare[-1]):
            yield name, ours[name], (alike or spare)[0]


def _unsharded(reference: list[int], engine: list[Any], ranks: int) -> list[int]:
    """Convert a rank's ``[query heads, key heads]`` to totals for the model.

    A rank holds its shard of the heads, and at least one key head. The heads may be split over fewer ranks than there
    are.
    """
    heads, keys = engine
    split = next((n for n in range(1, ranks + 1) if ranks % n == 0 and heads * n == reference[0]), ranks)
    fits = keys is None or keys == max(1, reference[1] // split)
    return [heads * split, reference[1] if fits else keys * split]


def _same(setting: Setting, ours: Any, theirs: Any, length: int | None) -> bool:
    if setting is Setting.WINDOW:
        return min(ours or math.inf, length or math.inf) == min(theirs or math.inf, length or math.inf)
    if setting is Setting.ACTIVATION:
        return math.dist(ours, theirs) <= _SAME_CURVE
    if isinstance(ours, float) or isinstance(theirs, float):
        return None not in (ours, theirs) and math.isclose(ours, theirs, rel_tol=_SAME_NUMBER)
    return bool(ours == theirs)


def in_words(setting: Setting, value: Any) -> str:
    if value is None:
        return "none"
    if setting is Setting.ACTIVATION:
        curves = {name: [*map(function, ACTIVATION_INPUTS)] for name, function in _ACTIVATIONS.items()}
        known = [name for name, curve in curves.items() if _same(setting, curve, value, None)]
        samples = ", ".join(f"f({x:g}) = {y:.5g}" for x, y in zip(ACTIVATION_INPUTS, value, strict=True) if abs(x) == 2)
        return known[0] if known else samples
    if setting is Setting.HEADS:
        return f"{value[0]} query and {value[1]} key heads"
    if setting is Setting.GROUPS:
        return f"the best {value[0]} of {value[1]}"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def onset(pair: Pair) -> int:
    """Return the first position whose output the difference can change."""
    if pair.setting is Setting.WINDOW:
        return min(window for window in (pair.reference, pair.engine) if window is not None)
    return int(pair.setting in (Setting.SCALE, Setting.SOFT_CAP, Setting.ROTARY, Setting.PAIRS))


def effect(pair: Pair, length: int, magnitude: float | None) -> float:
    """Estimate the relative change in the module's output over `length` tokens.

    `magnitude` is the RMS of the values that the setting acts on, if known.
    """
    setting, ours, theirs = pair.setting, pair.reference, pair.engine
    if length <= onset(pair):
        return 0.0
    if setting is Setting.WINDOW:
        return 1 - onset(pair) / min(max(ours or length, theirs or length), length)
    if setting is Setting.ROTARY:
        return rotary.distance(ours, theirs, length)
    if setting is Setting.ACTIVATION:
        return math.dist(ours, theirs) / (math.hypot(*ours) or 1.0) * 4  # the large inputs, where all agree, are rare
    if setting in (Setting.SCALE, Setting.ROUTED_SCALE):
        share = abs(ours - theirs) / max(abs(ours), abs(theirs))
        # Near-uniform attention hides a wrong scale, but a scale off by half or more was folded into the query.
        flatness = min(magnitude or 1.0, 1.0) if share < 0.5 else 1.0
        return share * flatness * 4  # it acts on every token
    if setting is Setting.EPSILON:
        return abs(ours - theirs) / (magnitude**2 + max(ours, theirs)) / 2 if magnitude else 0.0
    if setting in (Setting.SOFT_CAP, Setting.FINAL_SOFT_CAP):
        size = magnitude or 0.0
        capped = [cap * math.tanh(size / cap) if cap else size for cap in (ours, theirs)]
        return abs(capped[0] - capped[1]) / max(size, 1.0)
    return 1.0
