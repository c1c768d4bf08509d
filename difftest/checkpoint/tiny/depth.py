"""Choose the layers that a small checkpoint keeps."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from difftest.checkpoint.layers import LAYER_COUNTS, per_layer_values, text_layers

TOWER_DEPTH = 2
_MAX_VARIANTS = 4


def kinds(section: dict[str, Any], count: int, facts: Mapping[str, Hashable]) -> list[Hashable]:
    """Return a signature for each text layer, which is equal for layers of the same kind.

    A signature covers the layer's settings and its entries in ``facts``, which are keyed by tensor or module name.
    """
    traits: list[set[Hashable]] = [set() for _ in range(count)]
    for name, layer in text_layers(facts).items():
        if layer < count:
            traits[layer].add((re.sub(r"\.\d+\.", ".N.", name), facts[name]))
    for key, values in per_layer_values(section, count).items():
        # A list with a different value for most layers is a schedule, not a kind.
        if len(set(map(repr, values))) <= _MAX_VARIANTS:
            for layer, value in enumerate(values):
                traits[layer].add((key, repr(value)))
    return [frozenset(each) for each in traits]


def one_of_each(signatures: Sequence[Hashable], at_least: int = 2) -> list[int]:
    """Return the first layer of each kind, adding the earliest other layers until there are ``at_least``."""
    firsts = sorted({signatures.index(signature) for signature in signatures})
    others = [layer for layer in range(len(signatures)) if layer not in firsts]
    return sorted(firsts + others[: max(0, at_least - len(firsts))])


def recurs_regularly(signatures: Sequence[Hashable]) -> bool:
    """Return whether some kind occurs every nth layer, which an engine may assume without reading the config."""
    for kind in set(signatures):
        places = [layer for layer, signature in enumerate(signatures) if signature == kind]
        gaps = {later - earlier for earlier, later in pairwise(places)}
        if len(gaps) == 1 and gaps != {1}:
            return True
    return False


def shallow_tower(section: dict[str, Any], depth: int = TOWER_DEPTH) -> dict[str, Any]:
    """Return new values that limit a vision or audio tower to ``depth`` blocks."""
    key = depth_key(section)
    if key is None or section[key] <= depth:
        return {}
    changes: dict[str, Any] = {key: depth}
    for name, value in section.items():
        if isinstance(value, list | tuple) and value and re.search(r"(indexes|indices|idxs)$", name):
            changes[name] = [depth - 1]
        elif isinstance(value, list | tuple) and len(value) == section[key] and re.search("layer|block", name):
            changes[name] = list(value[-depth:])
    return changes


def depth_key(section: dict[str, Any]) -> str | None:
    names = (*LAYER_COUNTS, "depth", "layers", "encoder_layers")
    found = (key for key in section if key in names or key.endswith("_num_hidden_layers"))
    return next((key for key in found if type(section[key]) is int), None)


def feature_layers(config: dict[str, Any], depth: int = TOWER_DEPTH) -> dict[str, Any]:
    """Return new values for keys such as ``vision_feature_layer``, which select a tower's blocks by index."""

    def within(layer: int) -> int:
        return max(-depth, min(layer, depth - 1))

    picks = {key: value for key, value in config.items() if re.search(r"(feature|select)_layers?$", key)}
    return {
        key: within(value) if isinstance(value, int) else [within(layer) for layer in value]
        for key, value in picks.items()
        if value is not None
    }
