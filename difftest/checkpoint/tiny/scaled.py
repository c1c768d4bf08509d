"""A real checkpoint's config, made narrow. Head sizes, windows, the vocabulary and the set of keys stay."""

from __future__ import annotations

from typing import Any

from difftest.checkpoint.layers import TOWER, text_section
from difftest.checkpoint.tiny.depth import feature_layers, shallow_tower
from difftest.checkpoint.tiny.widths import Section, heads_key, hidden_key, narrowed, width

_HEADS, _HIDDEN = 4, 256


def scaled_config(config: Section, defaults: Section) -> Section:
    """``defaults`` holds what transformers assumes for absent keys. They stay absent, so their values bind the rest."""
    text = text_section(config)
    hidden = _attention(text, text_section(defaults), tower=False)[0]
    return _section(config, defaults, (text.get(hidden_key(text) or ""), hidden), tower=False)


def _section(section: Section, defaults: Section, text: tuple[Any, Any], tower: bool) -> Section:
    hidden, heads = _attention(section, defaults, tower)
    own = hidden_key(section, tower)
    # A section with no hidden size is a projector's, or that of one kind of layer, such as linear_attn_config.
    changes = narrowed(defaults | section, hidden, heads, tower) if own else narrowed(section, 0, heads)
    changes |= shallow_tower(section) if tower else feature_layers(section)
    for key, value in section.items():
        if isinstance(value, dict) and key != "auto_map":
            inner = defaults.get(key) if isinstance(defaults.get(key), dict) else {}
            changes[key] = _section(value, inner or {}, text, tower or bool(TOWER.search(key)))
        elif type(value) is int and value == text[0] and key != own and _is_output(section, key, own):
            changes[key] = width(key, value, text[0], text[1])
    return {key: changes.get(key, value) for key, value in section.items()}


def _is_output(section: Section, key: str, own: str | None) -> bool:
    """Outside the text model, a width equal to the text's is that of an output, unless it is the part's own too."""
    return own is None or section[key] != section[own] or key.startswith(("out", "text"))


def _attention(section: Section, defaults: Section, tower: bool) -> tuple[int, int]:
    """The new hidden size and head count."""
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
        return hidden // heads * fewer, fewer  # which keeps the head size that the config implies
    # The head size is stated, and differs from the implied one. It must go on differing.
    return min(hidden, _HIDDEN + 128 * (fewer * (section.get("head_dim") or 0) == _HIDDEN)), fewer
