"""Find config values under which the tensors would match, by building the model with each candidate value."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from difftest.checkpoint.architecture import suppress_errors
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
from difftest.checkpoint.matching.compare import Diff, compare
from difftest.checkpoint.matching.meta_model import MetaModel
from difftest.checkpoint.matching.stored import Weight
from difftest.checkpoint.patterns import by_pattern, numbers, pattern

Fault = tuple[str, str, int]

_NO_EFFECT_ON_SHAPES = re.compile(
    r"token_(id|index)$|(^|\.)(_|output_(hidden|att|router)|return_dict|use_cache|is_(encoder_)?decoder|chunk_size_f)"
    r"|label|rope|dropout|pdrop|window|quantization|initializer|_eps|pretraining_tp|dtype|problem_type|architectures"
    r"|auto_map|task_specific|transformers_version|softcapping"
)
_A_COUNT = re.compile(r"layers?$|depth$|blocks$|experts$|first_k|_step$")
_MAX_FIXES = 4


@dataclass
class Fix:
    """A change to one config key that resolves some faults."""

    key: str
    value: Any
    was: Any
    """The value that the config states or implies, or None if that is unknown."""
    stated: bool
    resolved: set[Fault]
    before: Diff
    alternatives: list[tuple[str, Any]] = field(default_factory=list)


def explain(meta: MetaModel, weights: Mapping[str, Weight], diff: Diff) -> tuple[list[Fix], MetaModel, Diff]:
    """Return the fixes, and the model and the diff with all of them applied.

    Each fix resolves some faults and adds none.
    """
    fixes: list[Fix] = []
    while diff.faults() and len(fixes) < _MAX_FIXES:
        found = _next_fix(meta, weights, diff)
        if found is None:
            break
        fix, meta, diff = found
        if earlier := next((each for each in fixes if each.key == fix.key), None):  # this key needed two steps
            earlier.value, earlier.alternatives = fix.value, []
            earlier.resolved |= fix.resolved
        else:
            fixes.append(fix)
    return fixes, meta, diff


def changed(raw: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return ``raw`` with ``key`` set. If ``key`` is the number of text layers, resize per-layer lists to match."""
    count = layer_count(raw)
    if count and key in (text_key(raw, name) for name in LAYER_COUNTS):
        raw = keep_layers(raw, [layer % count for layer in range(value)], count)
    return with_value(raw, key, value)


def _next_fix(meta: MetaModel, weights: Mapping[str, Weight], diff: Diff) -> tuple[Fix, MetaModel, Diff] | None:
    """Find one fix, trying counts first, then sizes, then flags.

    Most candidates are screened on a model with fewer layers. The best three are then confirmed on the full model.
    """
    stated = {key for key, value in leaves(meta.raw) if value is not None}
    full = _Trial(meta, weights, diff)
    trial = full.shallow()
    settings = _settings(meta)
    for candidates in (_counts(settings, weights, diff), _sizes(trial, settings), _switches(settings, diff)):
        promising = []
        for key, value, was, needs_full in candidates:
            if resolved := (full if needs_full else trial).resolved(key, value):
                promising.append((len(resolved), key not in stated, key, value, was, resolved))
        promising.sort(key=lambda entry: entry[:2], reverse=True)
        for _, _, key, value, was, resolved in promising[:3]:
            after = full.attempt(key, value)
            if after and after[1].faults() < diff.faults() and not _is_partial(diff, after[1]):
                others = [(k, v) for _, _, k, v, _, its_faults in promising if its_faults == resolved and k != key]
                return Fix(key, value, was, key in stated, diff.faults() - after[1].faults(), diff, others), *after
    return None


def _is_partial(before: Diff, after: Diff) -> bool:
    """Return whether a fix leaves a module partly missing, as turning off a bias does if the weight is missing too."""
    modules = {name.rpartition(".")[0] for name in before.missing.keys() - after.missing.keys()}
    return any(name.rpartition(".")[0] in modules for name in after.missing)


@dataclass
class _Trial:
    """A model and its weights, on which candidate values are tried."""

    meta: MetaModel
    weights: Mapping[str, Weight]
    diff: Diff

    def shallow(self) -> _Trial:
        """Return a trial with the fewest layers that show each fault pattern, since each candidate costs a build."""
        count, layer = layer_count(self.meta.raw), text_layers([*self.weights, *self.diff.missing])
        firsts = [names[0] for names in by_pattern(name for _, name, _ in self.diff.faults()).values()]
        depth = 1 + max(layer.get(name, 0) for name in firsts)
        cut = None
        if count is not None and depth < count:
            with suppress_errors():  # some families cannot be built without their later layers
                cut = self.meta.rebuilt(keep_layers(self.meta.raw, range(depth), count))
        if cut is None:
            return self
        kept = {name: self.weights[name] for name in in_first_layers(self.weights, depth)}
        return _Trial(cut, kept, compare(cut, kept))

    def attempt(self, key: str, value: Any) -> tuple[MetaModel, Diff] | None:
        with suppress_errors():  # most candidates are invalid, and constructors raise exceptions of every type
            meta = self.meta.rebuilt(changed(self.meta.raw, key, value))
            return meta, compare(meta, self.weights)
        return None

    def resolved(self, key: str, value: Any) -> set[Fault]:
        """Return the faults that setting ``key`` resolves, or none if it also adds a fault."""
        after = self.attempt(key, value)
        before = self.diff.faults()
        return before - after[1].faults() if after and after[1].faults() < before else set()

    def size(self, key: str, value: int, name: str, axis: int) -> int | None:
        """Return the expected size of one axis of the weight ``name`` when ``key`` is set to ``value``."""
        after = self.attempt(key, value)
        shape = after[1].placed[name].shape if after and name in after[1].placed else None
        return shape[axis] if shape and axis < len(shape) else None


Candidate = tuple[str, Any, Any, bool]
"""A key, a value to try, its current value, and whether it must be tried on the model with all its layers."""


def _settings(meta: MetaModel) -> dict[str, Any]:
    """Return the effective value of every key that might affect a shape, whether or not config.json states it."""
    config, prefix = meta.model.config, text_key(meta.raw, "")
    resolved = config.to_dict()
    only_text = text_path(resolved) != text_path(meta.raw)
    settings = dict(leaves(resolved, prefix if only_text else ""))
    try:
        source = inspect.getsource(inspect.getmodule(type(meta.model.get_decoder())) or type(config))
    except (OSError, TypeError, AttributeError):
        source = ""
    # The model may also read keys that its config class does not declare.
    optional = {prefix + key: None for key in re.findall(r"""getattr\((?:self\.)?config, ["'](\w+)["']""", source)}
    known = {key: value for key, value in leaves(meta.raw) if key not in settings}
    return {key: value for key, value in (optional | known | settings).items() if not _NO_EFFECT_ON_SHAPES.search(key)}


def _counts(settings: dict[str, Any], weights: Mapping[str, Weight], diff: Diff) -> Iterator[Candidate]:
    """Yield layer and expert counts to try, where the tensors are numbered up to another count than the model's."""
    stored, wanted = _extents(weights), _extents([*diff.placed, *diff.missing])
    pairs = {(wanted[stem], stored[stem]) for stem in wanted.keys() & stored.keys() if wanted[stem] != stored[stem]}
    for key, value in settings.items():
        if type(value) is int and _A_COUNT.search(key):
            yield from ((key, found, value, True) for expected, found in sorted(pairs) if expected == value)


def _extents(names: Any) -> dict[tuple[int, str], int]:
    """Return the length of each numbered list of modules, such as layers or experts, that ``names`` imply."""
    extents: dict[tuple[int, str], int] = {}
    for name in names:
        for position, (stem, number) in enumerate(zip(pattern(name).split("*"), numbers(name), strict=False)):
            place = (position, "experts" if "expert" in stem else stem)
            extents[place] = max(extents.get(place, 0), number + 1)
    return extents


def _sizes(trial: _Trial, settings: dict[str, Any]) -> Iterator[Candidate]:
    """Yield values that could give a misshapen tensor its stored size.

    A size is nearly always linear in a key, so two builds determine the value. The key is also tried as a divisor.
    """
    gaps: dict[tuple[int, int], tuple[str, int]] = {}
    for name, axes in trial.diff.misshapen.items():
        for axis in (axis for axis in axes if axis >= 0):
            found, wanted = (trial.weights[name].shape or ())[axis], (trial.diff.placed[name].shape or ())[axis]
            if found and wanted:
                gaps.setdefault((found, wanted), (name, axis))
    for (found, wanted), (name, axis) in list(gaps.items())[:2]:
        tower = trial.meta.in_tower(trial.diff.placed[name].parameter)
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
    """Return the value that gives ``size``, on the line through (first, at_first) and (second, at_second), if any."""
    if at_second is None or at_second == at_first:
        return set()
    return {first + Fraction((size - at_first) * (second - first), at_second - at_first)}


def _by_area(value: int, found: int, wanted: int) -> set[Fraction]:
    sides = int(found**0.5), int(wanted**0.5)
    return {Fraction(value * sides[0], sides[1]), Fraction(value * sides[1], sides[0])}


def _switches(settings: dict[str, Any], diff: Diff) -> Iterator[Candidate]:
    """Yield flags that add or remove a family of tensors, ranks that do so when unset, and dense layer counts."""
    for key, value in settings.items():
        if isinstance(value, bool):
            yield key, not value, value, False
        elif type(value) is int and key.endswith("rank") and diff.missing and diff.unexpected:
            yield key, None, value, False
        elif type(value) is int and "first_k" in key and diff.missing and diff.unexpected:
            layers = text_layers(diff.unexpected).values()
            yield from ((key, n, value, True) for n in {min(layers, default=0), max(layers, default=0) + 1})
