"""Find the text model's layers in a config and in tensor names, and cut a config to fewer layers."""

from __future__ import annotations

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

TEXT_SECTIONS = ("text_config", "language_config", "llm_config", "thinker_config", "decoder")
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
TOWER = re.compile(r"vision|visual|image|video|audio|speech|patch|projector|connector|resampler|(^|[._])vit([._]|$)")
DRAFT = re.compile(r"(^|\.)(mtp|nextn)([._]|$)")
"""Tensors of the multi-token prediction head, which only speculative decoding reads."""
DRAFT_COUNT = re.compile(r"(nextn|mtp).*(layers|modules)$")

_NUMBERED = re.compile(r"(.*?)\.(\d+)\.")
_INDEX_LIST = re.compile(r"layers$|layers?_(ids?|idxs?|indices|indexes|list)$|att(n|ention)_(idxs?|indices)$")
_THRESHOLD = re.compile(r"first_k_dense|max_window_layers|dense_layers$|layer_start_index$|first_dense_layers?$")
_NOT_PER_LAYER = re.compile(
    r"token|label|architectures|section|_factor$|limit$|range|mean$|std$|multipliers$|patch|image|vision|kernel|grid"
    r"|quantization|^rope_(parameters|scaling)$"
)


def text_path(config: dict[str, Any]) -> tuple[str, ...]:
    """Return the keys that lead to the text model's section of ``config``, or () if that is the top level."""
    for key in TEXT_SECTIONS:
        if isinstance(config.get(key), dict):
            return (key, *text_path(config[key]))
    return ()


def text_key(config: dict[str, Any], name: str) -> str:
    """Return the dotted key of the text model's setting ``name``, such as ``text_config.head_dim``."""
    return ".".join((*text_path(config), name))


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    for key in text_path(config):
        config = config[key]
    return config


def layer_count(config: dict[str, Any]) -> int | None:
    section = text_section(config)
    counts = [section[key] for key in _layer_keys(section) if type(section.get(key)) is int]
    counts += [len(section[key]) for key in ("layer_types", "layers_block_type") if isinstance(section.get(key), list)]
    return counts[0] if counts else None


def _layer_keys(section: dict[str, Any]) -> tuple[str, ...]:
    """Return the keys that may count the text layers. Beside `decoder_layers`, the others count the encoder's."""
    return ("decoder_layers",) if "decoder_layers" in section and "encoder_layers" in section else LAYER_COUNTS


def numbered(name: str) -> tuple[str, int] | None:
    """Split a name at its first index: ``model.layers.3.mlp.up_proj.weight`` gives ``("model.layers", 3)``."""
    match = _NUMBERED.match(name)
    return (match[1], int(match[2])) if match else None


def text_stack(names: Iterable[str]) -> str | None:
    """Return the prefix, such as ``model.layers``, under which the text layers are numbered."""
    indices: dict[str, set[int]] = defaultdict(set)
    tensors: Counter[str] = Counter()
    for name in names:
        if (place := numbered(name)) and not TOWER.search(place[0]) and not DRAFT.search(place[0]):
            indices[place[0]].add(place[1])
            tensors[place[0]] += 1
    return max(indices, key=lambda s: ("encoder" not in s, tensors[s], len(indices[s])), default=None)


def text_layers(names: Iterable[str]) -> dict[str, int]:
    """Map each tensor in a text layer to that layer's index."""
    places = {name: numbered(name) for name in names}
    stack = text_stack(places)
    return {name: place[1] for name, place in places.items() if place and place[0] == stack}


def in_first_layers(names: Iterable[str], layers: int) -> list[str]:
    """Return the tensors that remain when a model is cut to its first ``layers`` text layers."""
    names = list(names)
    layer = text_layers(names)
    return [name for name in names if layer.get(name, 0) < layers and not DRAFT.search(name)]


def per_layer_values(section: dict[str, Any], count: int) -> dict[str, Sequence[Any]]:
    """Return the value in every layer of each setting given as a per-layer list, a pattern or a list of indices."""
    values: dict[str, Sequence[Any]] = {}
    for key, value in section.items():
        if _is_per_layer(key, value, count):
            values[key] = value[:count]
        elif _is_index_list(key, value):
            values[key] = [layer + _first_index(section, count) in value for layer in range(count)]
        elif isinstance(value, dict) and _is_nested(key):
            values |= {f"{key}.{inner}": each for inner, each in per_layer_values(value, count).items()}
    return values


def keep_layers(config: dict[str, Any], kept: Sequence[int], count: int) -> dict[str, Any]:
    """Return a copy of ``config`` for a model with only the text layers ``kept``, out of ``count``."""
    config = copy.deepcopy(config)
    section = text_section(config)
    # Some multimodal configs repeat the text settings at their top level.
    for place in [section] if section is config else [section, config]:
        stated = [key for key in _layer_keys(place) if place.get(key) == count]
        if place is section or stated:
            _keep(place, list(kept), count)
            place.update(dict.fromkeys(stated, len(kept)))
    if not any(key in section for key in (*LAYER_COUNTS, "layer_types", "layers_block_type")):
        section["num_hidden_layers"] = len(kept)
    return config


def _keep(section: dict[str, Any], kept: list[int], count: int) -> None:
    """Rewrite the per-layer settings of ``section`` in place."""
    first = _first_index(section, count)
    drafts = sum(value for key, value in section.items() if DRAFT_COUNT.search(key) and type(value) is int)
    for key, value in section.items():
        if _is_per_layer(key, value, count) or _is_per_layer(key, value, count + drafts):
            picked = [value[layer] for layer in kept]
            section[key] = "".join(picked) if isinstance(value, str) else picked
        elif _is_index_list(key, value):
            section[key] = [kept.index(index - first) + first for index in value if index - first in kept]
        elif key == "per_layer_config" and isinstance(value, dict):
            section[key] = {str(kept.index(int(index))): entry for index, entry in value.items() if int(index) in kept}
        elif isinstance(value, dict) and _is_nested(key):
            _keep(value, kept, count)
        elif type(value) is int:
            section[key] = _recount(key, value, kept, count)


def _recount(key: str, value: int, kept: list[int], count: int) -> int:
    """Return the new value of an integer setting that counts or indexes layers."""
    if DRAFT_COUNT.search(key):
        return 0
    if _THRESHOLD.search(key):
        return sum(layer < value for layer in kept)
    if key.endswith("shared_layers"):  # counted from the last layer
        return sum(layer >= count - value for layer in kept)
    if key.endswith("layer_end_index") and value >= 0:
        return sum(layer <= value for layer in kept) - 1
    return value


def _is_nested(key: str) -> bool:
    return not (key in TEXT_SECTIONS or TOWER.search(key) or _NOT_PER_LAYER.search(key))


def _is_per_layer(key: str, value: Any, count: int) -> bool:
    if isinstance(value, str):
        return key.endswith("pattern") and len(value) == count
    if not isinstance(value, list | tuple) or len(value) != count or _NOT_PER_LAYER.search(key):
        return False
    # no_rope_layers is a flag per layer, although its name reads like a list of layers.
    return not _is_index_list(key, value) or (set(value) <= {0, 1} and "rope" in key)


def _is_index_list(key: str, value: Any) -> bool:
    if not isinstance(value, list | tuple) or not _INDEX_LIST.search(key) or TOWER.search(key):
        return False
    return all(type(index) is int and index >= 0 for index in value) and len(set(value)) == len(value)


def _first_index(section: dict[str, Any], count: int) -> int:
    """Return 1 if the section's layer indices are one-based, which shows as covering 1 to ``count``, and else 0."""
    listed = {index for key, value in section.items() if _is_index_list(key, value) for index in value}
    return int(listed == set(range(1, count + 1)))
