"""Shrink the widths in a real checkpoint's config. Head sizes, windows, the vocabulary and the set of keys are kept."""

from __future__ import annotations

from typing import Any

from difftest.checkpoint.layers import TOWER, text_section
from difftest.checkpoint.tiny.depth import feature_layers, shallow_tower
from difftest.checkpoint.tiny.widths import Section, heads_key, hidden_key, narrowed, width

_HEADS, _HIDDEN = 4, 256


def scaled_config(config: Section, defaults: Section) -> Section:
    """Return ``config`` with smaller widths.

    ``defaults`` holds the values that transformers assumes for absent keys. Those keys stay absent, so the new values
    must be consistent with their defaults.
    """
    text = text_section(config)
    hidden = _attention(text, text_section(defaults), tower=False)[0]
    return _section(config, defaults, (text.get(hidden_key(text) or ""), hidden), tower=False)


def _section(section: Section, defaults: Section, text: tuple[Any, Any], tower: bool) -> Section:
    hidden, heads = _attention(section, defaults, tower)
    hidden_name = hidden_key(section, tower)
    # A section with no hidden size is a projector's, or that of one kind of layer, such as linear_attn_config.
    changes = narrowed(defaults | section, hidden, heads, tower) if hidden_name else narrowed(section, 0, heads)
    changes |= shallow_tower(section) if tower else feature_layers(section)
    for key, value in section.items():
        if isinstance(value, dict) and key != "auto_map":
            inner = defaults.get(key) if isinstance(defaults.get(key), dict) else {}
            changes[key] = _section(value, inner or {}, text, tower or bool(TOWER.search(key)))
        elif type(value) is int and value == text[0] and key != hidden_name and _is_output(section, key, hidden_name):
            changes[key] = width(key, value, text[0], text[1])
    return {key: changes.get(key, value) for key, value in section.items()}


def _is_output(section: Section, key: str, hidden_name: str | None) -> bool:
    """Return whether ``key``, which equals the text hidden size, is an output width.

    If it also equals the section's hidden size, ``hidden_name``, only the key's name can tell.
    """
    return hidden_name is None or section[key] != section[hidden_name] or key.startswith(("out", "text"))


def _attention(section: Section, defaults: Section, tower: bool) -> tuple[int, int]:
    """Return the new hidden size and head count."""
    hidden, heads = section.get(hidden_key(section, tower) or "", 0), section.get(heads_key(section) or "")
    if heads is None:
        bound = heads_key(defaults) and not any("expand" in key for key in section)
        return hidden if bound else min(hidden, _HIDDEN), defaults.get(heads_key(defaults) or "", _HEADS)
    if "expand" in section and "num_attention_heads" not in section:  # the heads are a Mamba layer's
        return min(hidden, _HIDDEN), _HEADS
    fewer = min(heads, 2 if tower else _HEADS)
    implied_groups = defaults.get("num_key_value_heads")
    if "num_key_value_heads" not in section and type(implied_groups) is int and implied_groups != heads:
        fewer = min(heads, max(fewer, implied_groups))
    if not section.get("kv_lora_rank") and hidden == heads * (section.get("head_dim") or hidden // heads):
        return hidden // heads * fewer, fewer  # this keeps the head size that the config implies
    # The head size is stated, and differs from the implied one. The two must still differ afterwards.
    return min(hidden, _HIDDEN + 128 * (fewer * (section.get("head_dim") or 0) == _HIDDEN)), fewer
