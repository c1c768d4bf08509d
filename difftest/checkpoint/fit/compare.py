"""Stored weights against a blueprint: what is missing, left over or misshapen."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from difftest.checkpoint.architecture import Route, suppress_errors
from difftest.checkpoint.fit.blueprint import Blueprint, slot
from difftest.checkpoint.fit.stored import Shape, Stored
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import DRAFT, DRAFT_COUNT, layer_count, text_layers
from difftest.checkpoint.patterns import in_order
from difftest.checkpoint.schemes import is_cache_scale

_DERIVED = re.compile(
    r"(^|\.)(\w*inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|num_batches_tracked)$"
    r"|\.(attn|attention|crossattention)\.bias$"
)


@dataclass(frozen=True)
class Place:
    parameter: str
    shape: tuple[int, ...] | None
    """What the stored tensor should measure. None where a converter hides that."""


@dataclass
class Fit:
    placed: dict[str, Place] = field(default_factory=dict)
    missing: dict[str, Place] = field(default_factory=dict)
    """By the name under which saving would write it."""
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, list[int]] = field(default_factory=dict)
    """The axes that differ."""
    absent_towers: set[str] = field(default_factory=set)
    """The missing tensors of towers that were left out whole, which no config value is to explain."""

    def faults(self) -> set[tuple[str, str, int]]:
        return (
            {("missing", name, 0) for name in self.missing.keys() - self.absent_towers}
            | {("unexpected", name, 0) for name in self.unexpected}
            | {("misshapen", name, axis) for name, axes in self.misshapen.items() for axis in axes}
        )


def is_harmless(name: str) -> bool:
    """A table that the model works out itself, a scale for the cache, or part of a draft head."""
    return bool(_DERIVED.search(name) or is_cache_scale(name) or DRAFT.search(name))


def compare(blueprint: Blueprint, weights: Mapping[str, Stored]) -> Fit:
    fit = Fit()
    arrivals: dict[str, dict[str, Route]] = defaultdict(dict)
    for name in weights:
        route = blueprint.router.route(name)
        for target in route.targets:
            arrivals[target][name] = route
        if not route.targets:
            fit.unexpected.append(name)
    for parameter in blueprint.state:
        if parameter in arrivals:
            _place(blueprint, parameter, arrivals[parameter], weights, fit)
        elif _is_required(blueprint, parameter, arrivals):
            fit.missing |= {name: Place(parameter, shape) for name, shape in blueprint.wanted[parameter].values()}
    if not any(map(blueprint.in_tower, arrivals)):
        fit.absent_towers = {name for name, place in fit.missing.items() if blueprint.in_tower(place.parameter)}
    if fit.unexpected:
        spare = _spare(blueprint, weights, fit.unexpected)
        fit.unexpected = [name for name in fit.unexpected if name not in spare]
    return fit


def differing_axes(stored: Shape | None, wanted: tuple[int, ...] | None) -> list[int]:
    if stored is None or wanted is None:
        return []
    if len(stored) != len(wanted):
        return [-1]
    return [axis for axis, size in enumerate(stored) if size not in (None, wanted[axis])]


def _place(
    blueprint: Blueprint, parameter: str, routes: dict[str, Route], weights: Mapping[str, Stored], fit: Fit
) -> None:
    wanted = blueprint.wanted[parameter]
    sources = {source for _, source, _ in wanted}
    slots = {name: slot(name, route) for name, route in routes.items()}
    for name, route in routes.items():
        if route.converter is None:
            fit.placed[name] = Place(parameter, tuple(blueprint.state[parameter].shape))
        elif slots[name] in wanted:
            fit.placed[name] = Place(parameter, wanted[slots[name]][1])
        elif route.pattern in sources:
            fit.unexpected.append(name)  # an expert beyond the last
        else:
            fit.placed[name] = Place(parameter, None)
    if all(route.converter is not None and route.pattern in sources for route in routes.values()):
        absent = wanted.keys() - set(slots.values())
        fit.missing |= {wanted[each][0]: Place(parameter, wanted[each][1]) for each in absent}
    placed = [name for name in routes if name in fit.placed]
    axes = {name: found for name in placed if (found := differing_axes(weights[name].shape, fit.placed[name].shape))}
    if axes and not _converts(blueprint, routes, weights):
        fit.misshapen |= axes


def _converts(blueprint: Blueprint, routes: dict[str, Route], weights: Mapping[str, Stored]) -> bool:
    """Some converters accept more than the layout that they save, such as either orientation or a padded vocabulary."""
    first = next(iter(routes.values()))
    if first.converter is None or len(routes) > len(first.converter.source_patterns):
        return False
    with suppress_errors():  # a converter that fails on these shapes also fails when loading
        converter = copy.deepcopy(first.converter)
        for name in in_order(routes):
            tensor = torch.empty([int(size or 0) for size in weights[name].shape or ()], device="meta")
            converter.add_tensor(first.targets[0], name, routes[name].pattern, tensor)
        made = converter.convert(first.targets[0], model=blueprint.model, config=blueprint.model.config)
        shapes = {name: (value[0] if isinstance(value, list) else value).shape for name, value in made.items()}
        return all(shapes[target] == blueprint.state[target].shape for target in first.targets)
    return False


def _is_required(blueprint: Blueprint, parameter: str, arrivals: Mapping[str, object]) -> bool:
    twins = blueprint.ties[parameter]
    if any(twin in arrivals for twin in twins):
        return False
    if len(twins) > 1:  # one report for the lot, under the name that is saved
        return parameter == next(name for name in blueprint.state if name in twins)
    if parameter in blueprint.buffers and _DERIVED.search(parameter):
        return False
    return not DRAFT.search(parameter) and not blueprint.excuses(parameter, "_keys_to_ignore_on_load_missing")


def _spare(blueprint: Blueprint, weights: Mapping[str, Stored], names: list[str]) -> set[str]:
    """Left-over tensors that the model is meant to do without."""
    count = layer_count(blueprint.raw) or layer_count(blueprint.model.config.to_dict()) or 0
    drafts = max((n for key, n in leaves(blueprint.raw) if DRAFT_COUNT.search(key) and type(n) is int), default=0)
    layer = text_layers(weights)
    prefix = blueprint.model.base_model_prefix
    return {
        name
        for name in names
        if count <= layer.get(name, -1) < count + drafts
        or not blueprint.buffers.isdisjoint((name, f"{prefix}.{name}"))
        or any(blueprint.excuses(part, "_keys_to_ignore_on_load_unexpected") for part in (name, *weights[name].parts))
    }
