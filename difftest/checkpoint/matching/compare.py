"""Compare stored weights with a model's parameters, to find the missing, unexpected and misshapen ones."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from difftest.checkpoint.architecture import Route, suppress_errors
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import DRAFT, DRAFT_COUNT, layer_count, text_layers
from difftest.checkpoint.matching.meta_model import MetaModel, slot
from difftest.checkpoint.matching.stored import Shape, Weight
from difftest.checkpoint.patterns import in_order
from difftest.checkpoint.schemes import is_cache_scale

_DERIVED = re.compile(
    r"(^|\.)(\w*inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|num_batches_tracked)$"
    r"|\.(attn|attention|crossattention)\.bias$"
)


@dataclass(frozen=True)
class Placement:
    """The parameter that a stored tensor loads into."""

    parameter: str
    shape: tuple[int, ...] | None
    """The expected shape of the stored tensor, or None if a converter makes it unknown."""


@dataclass
class Diff:
    """The result of comparing the stored weights with a model, by weight name."""

    placed: dict[str, Placement] = field(default_factory=dict)
    missing: dict[str, Placement] = field(default_factory=dict)
    """The missing tensors, by the names that saving would give them."""
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, list[int]] = field(default_factory=dict)
    """The axes that differ, for each weight with a wrong shape."""
    absent_towers: set[str] = field(default_factory=set)
    """The missing tensors of towers that were left out entirely. No config fix is sought for these."""

    def faults(self) -> set[tuple[str, str, int]]:
        """Return every mismatch as (kind, weight name, axis)."""
        return (
            {("missing", name, 0) for name in self.missing.keys() - self.absent_towers}
            | {("unexpected", name, 0) for name in self.unexpected}
            | {("misshapen", name, axis) for name, axes in self.misshapen.items() for axis in axes}
        )


def is_harmless(name: str) -> bool:
    """Return whether a tensor is a buffer that the model computes, a KV cache scale, or part of a draft head."""
    return bool(_DERIVED.search(name) or is_cache_scale(name) or DRAFT.search(name))


def compare(meta: MetaModel, weights: Mapping[str, Weight]) -> Diff:
    diff = Diff()
    incoming: dict[str, dict[str, Route]] = defaultdict(dict)
    for name in weights:
        route = meta.router.route(name)
        for target in route.targets:
            incoming[target][name] = route
        if not route.targets:
            diff.unexpected.append(name)
    for parameter in meta.state:
        if parameter in incoming:
            _place(meta, parameter, incoming[parameter], weights, diff)
        elif _is_required(meta, parameter, incoming):
            diff.missing |= {name: Placement(parameter, shape) for name, shape in meta.wanted[parameter].values()}
    if not any(map(meta.in_tower, incoming)):
        diff.absent_towers = {name for name, place in diff.missing.items() if meta.in_tower(place.parameter)}
    if diff.unexpected:
        spare = _skipped(meta, weights, diff.unexpected)
        diff.unexpected = [name for name in diff.unexpected if name not in spare]
    return diff


def differing_axes(stored: Shape | None, wanted: tuple[int, ...] | None) -> list[int]:
    """Return the axes whose sizes differ, or [-1] if the numbers of axes differ. Unknown sizes match anything."""
    if stored is None or wanted is None:
        return []
    if len(stored) != len(wanted):
        return [-1]
    return [axis for axis, size in enumerate(stored) if size not in (None, wanted[axis])]


def _place(
    meta: MetaModel, parameter: str, routes: dict[str, Route], weights: Mapping[str, Weight], diff: Diff
) -> None:
    """Record in ``diff`` how the tensors in ``routes``, which all load into ``parameter``, match it."""
    wanted = meta.wanted[parameter]
    sources = {source for _, source, _ in wanted}
    slots = {name: slot(name, route) for name, route in routes.items()}
    for name, route in routes.items():
        if route.converter is None:
            diff.placed[name] = Placement(parameter, tuple(meta.state[parameter].shape))
        elif slots[name] in wanted:
            diff.placed[name] = Placement(parameter, wanted[slots[name]][1])
        elif route.pattern in sources:
            diff.unexpected.append(name)  # an expert beyond the last
        else:
            diff.placed[name] = Placement(parameter, None)
    if all(route.converter is not None and route.pattern in sources for route in routes.values()):
        absent = wanted.keys() - set(slots.values())
        diff.missing |= {wanted[each][0]: Placement(parameter, wanted[each][1]) for each in absent}
    placed = [name for name in routes if name in diff.placed]
    axes = {name: found for name in placed if (found := differing_axes(weights[name].shape, diff.placed[name].shape))}
    if axes and not _converts(meta, routes, weights):
        diff.misshapen |= axes


def _converts(meta: MetaModel, routes: dict[str, Route], weights: Mapping[str, Weight]) -> bool:
    """Return whether the converter turns these tensors into parameters of the right shapes.

    Some converters accept more than the layout that they save, such as either orientation or a padded vocabulary.
    """
    first = next(iter(routes.values()))
    if first.converter is None or len(routes) > len(first.converter.source_patterns):
        return False
    with suppress_errors():  # a converter that fails on these shapes also fails when loading
        converter = copy.deepcopy(first.converter)
        for name in in_order(routes):
            tensor = torch.empty([int(size or 0) for size in weights[name].shape or ()], device="meta")
            converter.add_tensor(first.targets[0], name, routes[name].pattern, tensor)
        made = converter.convert(first.targets[0], model=meta.model, config=meta.model.config)
        shapes = {name: (value[0] if isinstance(value, list) else value).shape for name, value in made.items()}
        return all(shapes[target] == meta.state[target].shape for target in first.targets)
    return False


def _is_required(meta: MetaModel, parameter: str, incoming: Mapping[str, object]) -> bool:
    tied = meta.ties[parameter]
    if any(alias in incoming for alias in tied):
        return False
    if len(tied) > 1:  # report tied parameters once, under the name that is saved
        return parameter == next(name for name in meta.state if name in tied)
    if parameter in meta.buffers and _DERIVED.search(parameter):
        return False
    return not DRAFT.search(parameter) and not meta.ignores(parameter, "_keys_to_ignore_on_load_missing")


def _skipped(meta: MetaModel, weights: Mapping[str, Weight], names: list[str]) -> set[str]:
    """Return the unexpected tensors that loading is meant to skip: draft layers, buffers and ignored keys."""
    count = layer_count(meta.raw) or layer_count(meta.model.config.to_dict()) or 0
    drafts = max((n for key, n in leaves(meta.raw) if DRAFT_COUNT.search(key) and type(n) is int), default=0)
    layer = text_layers(weights)
    prefix = meta.model.base_model_prefix
    return {
        name
        for name in names
        if count <= layer.get(name, -1) < count + drafts
        or not meta.buffers.isdisjoint((name, f"{prefix}.{name}"))
        or any(meta.ignores(part, "_keys_to_ignore_on_load_unexpected") for part in (name, *weights[name].parts))
    }
