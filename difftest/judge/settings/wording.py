"""Describe a setting in messages, and find the key of config.json that it comes from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import text_path
from difftest.judge.settings.differences import Pair
from difftest.trace.plan import Plan
from difftest.trace.ranges import ranges
from difftest.trace.settings import Setting


class Words(NamedTuple):
    name: str
    phrase: str
    keys: tuple[str, ...]
    """Patterns for the last part of the setting's config key, most likely first."""


WORDS = {
    Setting.HEADS: Words("heads", "{}", ("num_key_value_heads", "num_attention_heads|n_head")),
    Setting.HEAD_SIZE: Words("head size", "a head size of {}", ("(qk_)?head_dim",)),
    Setting.WINDOW: Words("sliding window", "a sliding window of {}", ("sliding_window(_size)?",)),
    Setting.SCALE: Words(
        "attention scale",
        "an attention scale of {}",
        ("query_pre_attn_scalar|attention_multiplier|scale_attn_.*", "mscale_all_dim", "head_dim"),
    ),
    Setting.SOFT_CAP: Words("attention soft cap", "an attention soft cap of {}", ("att.*soft_?cap.*",)),
    Setting.ROTARY: Words("rotary table", "a rotary table with {}", ("rope_theta", "rotary_emb_base")),
    Setting.PAIRS: Words("rotary pairs", "rotary pairs taken from {}", ("rope_interleaved?",)),
    Setting.EPSILON: Words("norm epsilon", "a norm epsilon of {}", (".*norm_eps(ilon)?",)),
    Setting.ACTIVATION: Words("activation", "the activation {}", ("hidden_act(ivation)?|activation_function",)),
    Setting.TOP_K: Words("experts per token", "top-{} routing", ("num_experts_per_tok(en)?|moe_(top_?)?k",)),
    Setting.SCORING: Words("router scoring", "a router that scores by {}", ("scor(ing|e)_func(tion)?",)),
    Setting.RENORMALISED: Words("router renormalisation", "a router with renormalisation {}", ("norm_topk_prob",)),
    Setting.ROUTED_SCALE: Words("routed scale", "a scale of {} on its routed experts", ("routed_scaling_factor",)),
    Setting.GROUPS: Words("expert groups", "expert groups ({})", ("topk_group", "n_group")),
    Setting.TIME_STEP: Words("time step limit", "a time step limit of {}", ("time_step_limit", "time_step_min")),
    Setting.FINAL_SOFT_CAP: Words("final soft cap", "a final soft cap of {}", ("(final_logit|logits)_soft_?cap.*",)),
}
_ROTARY_KEYS = {
    "a width": ("partial_rotary_factor|rotary_(dim|pct)",),
    "a magnitude": ("attention_factor", "mscale", "mscale_all_dim", "factor"),
}
_STATED_IN_CONFIG = (
    Setting.EPSILON,
    Setting.SOFT_CAP,
    Setting.FINAL_SOFT_CAP,
    Setting.TOP_K,
    Setting.SCORING,
    Setting.RENORMALISED,
    Setting.ROUTED_SCALE,
)
"""Settings whose exact value is in one key that applies to every layer. A window's key applies only to some."""
_INERT = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
"""Config keys, each with the value at which it has no effect."""
_OFTEN_LEFT_OUT = {
    Setting.SCORING: "scoring_func",
    Setting.RENORMALISED: "norm_topk_prob",
    Setting.ROUTED_SCALE: "routed_scaling_factor",
}


class Source(NamedTuple):
    """The key of config.json that a setting comes from."""

    key: str | None
    absent: bool = False
    """Whether the file lacks the key."""
    ignored: bool = False
    """Whether the file gives the engine's value and not the reference's."""


def source_of(pair: Pair, config: dict[str, Any], tower: bool) -> Source:
    section = {key: value for key, value in leaves(config) if ("vis" in key.rpartition(".")[0]) == tower}
    patterns = [*WORDS[pair.setting].keys]
    if pair.setting is Setting.WINDOW and None in (pair.reference, pair.engine):
        mixed = any(k.endswith("layer_types") and len({*map(str, v or ())}) > 1 for k, v in section.items())
        if mixed or pair.reference is None:
            patterns.insert(0, "layer_types")
    if pair.setting is Setting.ROTARY:
        patterns[:0] = [key for start, keys in _ROTARY_KEYS.items() if pair.shown[0].startswith(start) for key in keys]
    keys = [key for pattern in patterns for key in section if re.fullmatch(pattern, key.rpartition(".")[2])]
    keys = [key for key in keys if key not in _INERT or _INERT[key] != section[key]]
    if not keys and pair.setting in _OFTEN_LEFT_OUT:
        return Source(".".join([*text_path(config), _OFTEN_LEFT_OUT[pair.setting]]), absent=True)
    if pair.setting is Setting.ROTARY and keys and keys[0].count(".") and "magnitude" not in pair.shown[0]:
        # Frequencies follow from several keys together, and some models have a set for each kind of layer.
        keys[:0] = re.findall(r"^.*rope_(?:parameters|scaling)", keys[0])
    ours = [key for key in keys if pair.setting in _STATED_IN_CONFIG and section[key] == pair.reference]
    theirs = [key for key in keys if pair.setting in _STATED_IN_CONFIG and section[key] == pair.engine]
    ignored = bool(theirs) and not ours and pair.engine is not None
    return Source(next(iter(ours or theirs or keys), None), ignored=ignored)


def headline(pair: Pair, holders: list[str], source: Source) -> str:
    """Return the start of a finding's message. `holders` are the submodules that have the difference."""
    words, (ours, theirs) = WORDS[pair.setting], pair.shown
    inner = " and ".join(name for name in holders if name and pair.setting is Setting.EPSILON)
    subject = (
        f"this layer's {inner}" if inner else "the head" if pair.setting is Setting.FINAL_SOFT_CAP else "this layer"
    )
    given = f"no {words.name}" if pair.reference is None else words.phrase.format(ours)
    values = f"gives {subject} {given}; the engine built it with {theirs}."
    if source.ignored:
        return f"transformers {values}\nThe engine follows {source.key} in config.json, and transformers does not."
    if source.absent:
        return f"transformers {values}\nconfig.json has no {source.key}."
    return f"The checkpoint {values}"


def table(pairs: Iterable[Pair], plan: Plan) -> list[dict[str, Any]]:
    """Return the report's table of settings. Layers with the same two values share a row."""
    points = {point.name: point for point in plan.points}
    rows: dict[tuple[Setting, bool, tuple[str, str], bool], list[int | None]] = defaultdict(list)
    for pair in pairs:
        point = points.get(pair.point)
        rows[pair.setting, bool(point and point.tower), pair.shown, pair.same].append(point.layer if point else None)
    return [
        {
            "setting": WORDS[setting].name + (" (vision)" if tower else ""),
            "layers": layer_ranges(layers),
            "reference": shown[0],
            "engine": shown[1],
            "same": same,
        }
        for (setting, tower, shown, same), layers in sorted(rows.items(), key=lambda row: [*Setting].index(row[0][0]))
    ]


def layer_ranges(layers: Iterable[int | None]) -> str:
    """Return text such as ``0-2, 5``. Modules outside the layers add nothing."""
    return ", ".join(ranges(layer for layer in layers if layer is not None))
