"""Shrink a config class's defaults, for building a tiny checkpoint from a model type."""

from __future__ import annotations

import inspect
import re
from typing import Any

import transformers

from difftest.checkpoint.architecture import suppress_errors
from difftest.checkpoint.keys import merged
from difftest.checkpoint.layers import DRAFT_COUNT, TOWER
from difftest.checkpoint.tiny import families
from difftest.checkpoint.tiny.depth import depth_key, feature_layers, shallow_tower
from difftest.checkpoint.tiny.widths import Section, heads_key, hidden_key, narrowed, width

HEAD, VOCABULARY, POSITIONS, WINDOW, PATCHES_PER_SIDE = 64, 512, 512, 16, 8

_HEAD_SIZE = re.compile(r"(^|_)(head_dim|head_size|headdim|d_head|dim_head|d_kv|kv_channels)$|^query_pre_attn_scalar$")
_CEILINGS = (
    (
        r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len|model_max_length|context_length|seq_length)$",
        POSITIONS,
    ),
    (r"^(sliding_window(_size)?|attention_window_size|window_size|local_attention(_window_len)?)$", WINDOW),
    (r"^(mamba_|attention_)?chunk_size$|^(ssm_)?state_size$|^mamba_d_state$", 64),
    (r"^(q|o)_lora_rank$", 128),
    (r"^(time_step|mamba_dt)_rank$", 16),
    (r"vocab|^codebook_size$", VOCABULARY),
    (r"^num_position_embeddings$", PATCHES_PER_SIDE**2),
)
_TEXT_TOKENS = {"pad": 0, "bos": 1, "eos": 2}
TOKEN_KEY = re.compile(r"(.+)_token_(id|index)$")


def small_settings(config_class: Any, given: Section) -> Section:
    """Return arguments for ``config_class`` with small widths and the default number of text layers.

    The sizes are chosen to suit the user's settings, ``given``, which the caller still has to merge in.
    """
    known = families.SETTINGS.get(config_class.model_type, {})
    default = config_class(**_types_only(given))
    if getattr(default, "vision_config", {}) is None:  # the class can do without a tower, but no published model does
        default = config_class(vision_config={}, **_types_only(given))
    text = default.get_text_config()
    old = text.to_dict()
    old_hidden = old.get(hidden_key(old) or "")
    hidden, _ = _attention(old, _given_for(text, default, given), tower=False)
    return merged(_section(default, given, (old_hidden, hidden), tower=False, nested=False), known)


def as_arguments(config_class: Any, given: Section) -> Section:
    """Rename the keys of ``given`` to the class's argument names, such as GPT-2's ``n_embd`` for ``hidden_size``."""
    aliases = getattr(config_class, "attribute_map", {})
    aliases = {name: alias for alias, name in aliases.items()} | aliases
    taken = inspect.signature(config_class.__init__).parameters
    return {aliases[key] if key not in taken and aliases.get(key) in taken else key: v for key, v in given.items()}


def is_derived(config_class: Any, key: str) -> bool:
    """Return whether the class computes ``key`` from other settings when it is not given."""
    parameter = inspect.signature(config_class.__init__).parameters.get(key)
    return parameter is None or parameter.default is None


def sub_configs(config: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if isinstance(value, transformers.PretrainedConfig)}


def _types_only(given: Section) -> Section:
    nested = {key: value for key, value in given.items() if isinstance(value, dict) and "model_type" in value}
    return {key: {"model_type": value["model_type"]} for key, value in nested.items()}


def _given_for(wanted: Any, config: Any, given: Section) -> Section:
    """Return the section of ``given`` that applies to ``wanted``, which is ``config`` or one of its sub-configs."""
    if config is wanted:
        return as_arguments(type(config), given)
    found = (_given_for(wanted, sub, given.get(key) or {}) for key, sub in sub_configs(config).items())
    return next(filter(None, found), {})


def _section(default: Any, given: Section, text: tuple[int | None, int], *, tower: bool, nested: bool) -> Section:
    """Return small settings for one config and its sub-configs. ``text`` is the old and new text hidden size."""
    cls, subs = type(default), sub_configs(default)
    given = as_arguments(cls, given)
    old = as_arguments(cls, {key: value for key, value in default.to_dict().items() if key not in subs})
    if not tower and "num_key_value_heads" in old and not old.get("kv_lora_rank"):
        old["num_key_value_heads"] = 2  # whatever the default, nearly every published model uses GQA
    hidden, heads = _attention(old, given, tower)
    sizes = _head_sizes(old) | _limits(old, tower)
    sizes |= narrowed(old | sizes, hidden, heads, tower) if hidden_key(old, tower) else {}
    if tower:
        sizes |= shallow_tower(old, given.get(depth_key(old) or "") or 2) | _image_size(old, given)
    if tower or not hidden_key(old):
        sizes |= _output_widths(old, text, hidden_key(old, tower))
    settings = _parent_choices(default) if nested else {}
    settings |= {key: value for key, value in sizes.items() if key in settings or not is_derived(cls, key)}
    if not tower:
        settings |= _unset_counts(old, sizes, hidden // heads) | _token_ids(old) | feature_layers(old)
    for key, sub in subs.items():
        in_tower = tower or bool(TOWER.search(key) or re.search("vq|perceiver|qformer|codec", key))
        settings[key] = _section(sub, given.get(key) or {}, text, tower=in_tower, nested=True)
        settings |= _projector_inputs(old, sub.to_dict(), settings[key]) if in_tower else {}
    return merged(settings, families.SETTINGS.get(default.model_type, {}) if nested else {})


def _attention(old: Section, given: Section, tower: bool) -> tuple[int, int]:
    """Return the hidden size and the number of heads. If only one is given, the other is derived from it."""
    hidden, heads = given.get(hidden_key(old, tower) or ""), given.get(heads_key(old) or "")
    heads = heads or (max(1, hidden // HEAD) if hidden else 2 if tower else 4)
    return hidden or heads * HEAD, heads


def _parent_choices(default: Any) -> Section:
    """Return the settings in which the parent config overrides this sub-config's defaults."""
    own = {}
    with suppress_errors():  # some sub-configs cannot be built without arguments
        own = type(default)().to_dict()
    chosen = {key: value for key, value in default.to_dict().items() if own.get(key) != value and key[0] != "_"}
    return as_arguments(type(default), chosen) | ({"model_type": default.model_type} if default.model_type else {})


def _head_sizes(old: Section) -> Section:
    sizes = {key: HEAD for key, value in old.items() if type(value) is int and _HEAD_SIZE.search(key)}
    if old.get("kv_lora_rank"):
        # The engines' latent attention kernels are built for the published widths.
        sizes = {key: value for key, value in sizes.items() if key.startswith("linear")}
    return {key: value for key, value in sizes.items() if not key.startswith(("index", "qk_", "global"))}


def _limits(old: Section, tower: bool) -> Section:
    sizes: Section = {}
    for key, value in old.items():
        if type(value) is not int or (tower and "window" in key):
            continue
        for pattern, ceiling in _CEILINGS:
            if re.search(pattern, key):
                sizes[key] = min(value, ceiling)
        if key == "vocab_size":
            sizes[key] = VOCABULARY
        elif key == "original_max_position_embeddings":
            sizes[key] = max(WINDOW, POSITIONS * value // max(value, old.get("max_position_embeddings", value)))
        elif key == "rotary_dim":
            sizes[key] = min(value, HEAD // 2)
        elif DRAFT_COUNT.search(key):
            sizes[key] = 0
    return sizes


def _image_size(old: Section, given: Section) -> Section:
    size, patch = old.get("image_size"), given.get("patch_size", old.get("patch_size"))
    if size is None or patch is None:
        return {}
    side = PATCHES_PER_SIDE * (patch if isinstance(patch, int) else patch[0])
    return {"image_size": side if isinstance(size, int) else [side, side]}


def _output_widths(old: Section, text: tuple[int | None, int], own: str | None) -> Section:
    """Return new values that keep a tower's or a projector's output as wide as the text model."""
    sizes = {key: value for key, value in old.items() if type(value) is int and key != own}
    output = re.compile(r"^(out_hidden_size|hidden_size|text_hidden_size|mm_hidden_size|output_dim)$")
    changes = {key: width(key, value, text[0], text[1]) for key, value in sizes.items() if own is None}
    return {key: value for key, value in changes.items() if value != old[key]} | {
        key: text[1] for key in sizes if output.search(key)
    }


def _projector_inputs(old: Section, tower: Section, small: Section) -> Section:
    """Return new values that keep a projector's input as wide as the tower."""
    key = hidden_key(tower, tower=True)
    inputs = [
        name for name, value in old.items() if key in small and value == tower[key] and re.search("proj|mm_", name)
    ]
    return {name: small[key] for name in inputs if key}


def _unset_counts(old: Section, sizes: Section, head: int) -> Section:
    """Return values for settings that a class neither sets by default nor computes."""
    usual = {"num_experts_per_tok": 2, "head_dim": head}
    counts: Section = {key: value for key, value in usual.items() if old.get(key, 0) is None}
    if old.get("is_decoder") is False:
        counts["is_decoder"] = True
    if "num_key_value_heads" in old:
        counts["num_key_value_heads"] = sizes.get("num_key_value_heads", old["num_key_value_heads"])
    return counts


def _token_ids(old: Section) -> Section:
    """Return special token ids. Placeholder tokens get the padding id until a processor assigns theirs."""
    roles = {key: match[1] for key in old if (match := TOKEN_KEY.match(key))}
    return {
        key: _TEXT_TOKENS.get(role, 0) for key, role in roles.items() if role in _TEXT_TOKENS or old[key] is not None
    }
