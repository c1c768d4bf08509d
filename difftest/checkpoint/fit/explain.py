"""The config values under which the tensors would fit, found by building the architecture with each candidate."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from difftest.checkpoint.architecture import suppress_errors
from difftest.checkpoint.fit.blueprint import Blueprint
from difftest.checkpoint.fit.compare import Fit, compare
from difftest.checkpoint.fit.stored import Stored
from difftest.checkpoint.keys import leaves, with_value
from difftest.checkpoint.layers import (
    LAYER_COUNTS,
    TOWER,
    in_first_layers,
    keep_layers,
    layer_count,
    text_key,
    text_layers,
    text_path,
)
from difftest.checkpoint.patterns import by_pattern, numbers, pattern

Fault = tuple[str, str, int]

_SHAPES_NOTHING = re.compile(
    r"token_(id|index)$|(^|\.)(_|output_(hidden|att|router)|return_dict|use_cache|is_(encoder_)?decoder|chunk_size_f)"
    r"|label|rope|dropout|pdrop|window|quantization|initializer|_eps|pretraining_tp|dtype|problem_type|architectures"
    r"|auto_map|task_specific|transformers_version|softcapping"
)
_A_COUNT = re.compile(r"layers?$|depth$|blocks$|experts$|first_k|_step$")
_MOST_FIXES = 4


@dataclass
class Fix:
    key: str
    value: Any
    was: Any
    """What the config states or implies. None if it cannot be told."""
    stated: bool
    interventions: set[Fault]
    before: Fit
    alternatives: list[tuple[str, Any]] = field(default_factory=list)


def explain(blueprint: Blueprint, weights: Mapping[str, Stored], fit: Fit) -> tuple[list[Fix], Blueprint, Fit]:
    """The fixes, each of which mends some faults and adds none, and how things stand once they are made."""
    fixes: list[Fix] = []
    while fit.faults() and len(fixes) < _MOST_FIXES:
        found = _next_fix(blueprint, weights, fit)
        if found is None:
            break
        fix, blueprint, fit = found
        if earlier := next((each for each in fixes if each.key == fix.key), None):  # it took two steps to get there
            earlier.value, earlier.alternatives = fix.value, []
            earlier.interventions |= fix.interventions
        else:
            fixes.append(fix)
    return fixes, blueprint, fit


def changed(raw: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """With the per-layer lists cut to match, if ``key`` is the number of text layers."""
    count = layer_count(raw)
    if count and key in (text_key(raw, name) for name in LAYER_COUNTS):
        raw = keep_layers(raw, [layer % count for layer in range(value)], count)
    return with_value(raw, key, value)


def _next_fix(blueprint: Blueprint, weights: Mapping[str, Stored], fit: Fit) -> tuple[Fix, Blueprint, Fit] | None:
    stated = {key for key, value in leaves(blueprint.raw) if value is not None}
    full = _Trial(blueprint, weights, fit)
    trial = full.shallow()
    settings = _settings(blueprint)
    for candidates in (_counts(settings, weights, fit), _sizes(trial, settings), _switches(settings, fit)):
        promising = []
        for key, value, was, whole in candidates:
            if mended := (full if whole else trial).mended(key, value):
                promising.append((len(mended), key not in stated, key, value, was, mended))
        promising.sort(key=lambda entry: entry[:2], reverse=True)
        for _, _, key, value, was, mended in promising[:3]:
            after = full.attempt(key, value)
            if after and after[1].faults() < fit.faults() and not _half_mended(fit, after[1]):
                others = [(k, v) for _, _, k, v, _, theirs in promising if theirs == mended and k != key]
                return Fix(key, value, was, key in stated, fit.faults() - after[1].faults(), fit, others), *after
    return None


def _half_mended(before: Fit, after: Fit) -> bool:
    """Turning off a bias is no explanation of a module whose weight is missing too."""
    modules = {name.rpartition(".")[0] for name in before.missing.keys() - after.missing.keys()}
    return any(name.rpartition(".")[0] in modules for name in after.missing)


@dataclass
class _Trial:
    blueprint: Blueprint
    weights: Mapping[str, Stored]
    fit: Fit

    def shallow(self) -> _Trial:
        """Only as deep as it takes to show each pattern of fault once, since every candidate costs a build."""
        count, layer = layer_count(self.blueprint.raw), text_layers([*self.weights, *self.fit.missing])
        firsts = [names[0] for names in by_pattern(name for _, name, _ in self.fit.faults()).values()]
        depth = 1 + max(layer.get(name, 0) for name in firsts)
        cut = None
        if count is not None and depth < count:
            with suppress_errors():  # some families cannot be built without their later layers
                cut = self.blueprint.rebuilt(keep_layers(self.blueprint.raw, range(depth), count))
        if cut is None:
            return self
        kept = {name: self.weights[name] for name in in_first_layers(self.weights, depth)}
        return _Trial(cut, kept, compare(cut, kept))

    def attempt(self, key: str, value: Any) -> tuple[Blueprint, Fit] | None:
        with suppress_errors():  # most candidates are invalid, and constructors raise exceptions of every type
            blueprint = self.blueprint.rebuilt(changed(self.blueprint.raw, key, value))
            return blueprint, compare(blueprint, self.weights)
        return None

    def mended(self, key: str, value: Any) -> set[Fault]:
        after = self.attempt(key, value)
        before = self.fit.faults()
        return before - after[1].faults() if after and after[1].faults() < before else set()

    def size(self, key: str, value: int, name: str, axis: int) -> int | None:
        after = self.attempt(key, value)
        shape = after[1].placed[name].shape if after and name in after[1].placed else None
        return shape[axis] if shape and axis < len(shape) else None


Candidate = tuple[str, Any, Any, bool]
"""A key, a value to try, its present value, and whether only the whole model can judge it."""


def _settings(blueprint: Blueprint) -> dict[str, Any]:
    """The value in force for every key that might shape a tensor, whether or not config.json states it."""
    config, prefix = blueprint.model.config, text_key(blueprint.raw, "")
    resolved = config.to_dict()
    only_text = text_path(resolved) != text_path(blueprint.raw)
    settings = dict(leaves(resolved, prefix if only_text else ""))
    try:
        source = inspect.getsource(inspect.getmodule(type(blueprint.model.get_decoder())) or type(config))
    except (OSError, TypeError, AttributeError):
        source = ""
    # The model may also read keys that its config class does not declare.
    optional = {prefix + key: None for key in re.findall(r"""getattr\((?:self\.)?config, ["'](\w+)["']""", source)}
    known = {key: value for key, value in leaves(blueprint.raw) if key not in settings}
    return {key: value for key, value in (optional | known | settings).items() if not _SHAPES_NOTHING.search(key)}


def _counts(settings: dict[str, Any], weights: Mapping[str, Stored], fit: Fit) -> Iterator[Candidate]:
    """Numbers of layers or experts, where the numbering of the tensors stops before or after the model's."""
    stored, wanted = _extents(weights), _extents([*fit.placed, *fit.missing])
    pairs = {(wanted[stem], stored[stem]) for stem in wanted.keys() & stored.keys() if wanted[stem] != stored[stem]}
    for key, value in settings.items():
        if type(value) is int and _A_COUNT.search(key):
            yield from ((key, found, value, True) for expected, found in sorted(pairs) if expected == value)


def _extents(names: Any) -> dict[tuple[int, str], int]:
    extents: dict[tuple[int, str], int] = {}
    for name in names:
        for position, (stem, number) in enumerate(zip(pattern(name).split("*"), numbers(name), strict=False)):
            place = (position, "experts" if "expert" in stem else stem)
            extents[place] = max(extents.get(place, 0), number + 1)
    return extents


def _sizes(trial: _Trial, settings: dict[str, Any]) -> Iterator[Candidate]:
    """Sizes are nearly always linear in a key, so two builds give the value. A divisor is tried as well."""
    gaps: dict[tuple[int, int], tuple[str, int]] = {}
    for name, axes in trial.fit.misshapen.items():
        for axis in (axis for axis in axes if axis >= 0):
            found, wanted = (trial.weights[name].shape or ())[axis], (trial.fit.placed[name].shape or ())[axis]
            if found and wanted:
                gaps.setdefault((found, wanted), (name, axis))
    for (found, wanted), (name, axis) in list(gaps.items())[:2]:
        tower = trial.blueprint.in_tower(trial.fit.placed[name].parameter)
        for key, value in settings.items():
            if (TOWER.search(key) and not tower) or key.rpartition(".")[2] in LAYER_COUNTS:
                continue
            if type(value) is int and value > 0:
                guesses = {Fraction(value * found, wanted), Fraction(value * wanted, found)}
                guesses |= _solved(value, wanted, 2 * value, trial.size(key, 2 * value, name, axis), found)
                if "image_size" in key or "patch_size" in key:  # the number of positions is a square
                    guesses |= _by_area(value, found, wanted)
                yield from ((key, int(g), value, False) for g in sorted(guesses) if g.denominator == 1 and g > 0)
            elif value is None and (low := trial.size(key, 64, name, axis)):
                high = trial.size(key, 128, name, axis)
                was = next((int(g) for g in _solved(64, low, 128, high, wanted) if g.denominator == 1), None)
                solved = _solved(64, low, 128, high, found)
                yield from ((key, int(g), was, False) for g in solved if g.denominator == 1 and g > 0)


def _solved(first: int, at_first: int, second: int, at_second: int | None, size: int) -> set[Fraction]:
    if at_second is None or at_second == at_first:
        return set()
    return {first + Fraction((size - at_first) * (second - first), at_second - at_first)}


def _by_area(value: int, found: int, wanted: int) -> set[Fraction]:
    sides = int(found**0.5), int(wanted**0.5)
    return {Fraction(value * sides[0], sides[1]), Fraction(value * sides[1], sides[0])}


def _switches(settings: dict[str, Any], fit: Fit) -> Iterator[Candidate]:
    """Flags that add or remove a whole family of tensors, and ranks that do so by being unset."""
    for key, value in settings.items():
        if isinstance(value, bool):
            yield key, not value, value, False
        elif type(value) is int and key.endswith("rank") and fit.missing and fit.unexpected:
            yield key, None, value, False
        elif type(value) is int and "first_k" in key and fit.missing and fit.unexpected:
            layers = text_layers(fit.unexpected).values()
            yield from ((key, n, value, True) for n in {min(layers, default=0), max(layers, default=0) + 1})
