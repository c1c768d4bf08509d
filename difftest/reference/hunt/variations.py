"""Derive the variations of a config from its keys' names, types and values. No family has a list of its own."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from difftest.checkpoint.keys import Config
from difftest.checkpoint.tiny import published
from difftest.checkpoint.tiny.families import FULL, SLIDING
from difftest.reference.hunt import rotary
from difftest.trace.hunt import Variation

_ACTIVATIONS = ("gelu", "silu", "gelu_pytorch_tanh", "relu", "relu2", "quick_gelu")
_WINDOW, _WIDE_WINDOW = 8, 256
_TIED = "tie_word_embeddings"
_NOT_INFERENCE = re.compile(
    r"^_|^output_|^return_|use_cache|drop|jitter|noise|loss|init|^time_step_(min|max|floor)$|kernels?$|_impl|rescale_pre"
    r"|_token_(id|index)$|is_encoder_decoder|is_decoder|is_causal|bidirectional|cross_attention|mtp|nextn|^index|pretraining|dtype"
    r"|model_type|window|^rope_(parameters|theta|scaling)$|partial_rotary"
)
"""Keys for training or for other tasks, keys of a sparse indexer, and keys that have a rule of their own."""
_BOUND = re.compile(r"cap|limit|clip|clamp")
_SCALE = re.compile(r"scal|multiplier|factor|alpha|beta|temperature|theta|_base$|magnitude|threshold")
_COUNT = re.compile(
    r"shared_expert$|shared_experts$|per_tok|top_?k|^moe_k$|dense_(replace|layers)$|sparse_step|layer_(step|freq|interval)$"
    r"|conv_kernel|d_conv|L_cache|kv_shared_layers"
)
_GROUPS = re.compile(r"^(mamba_)?n_?groups?$")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")


@dataclass(frozen=True, kw_only=True)
class Section:
    """The top level of a config, or one of its sub-configs."""

    name: str | None
    values: Config
    """The keys that the config class knows."""
    saved: Config
    """The section as it is in config.json."""
    hints: dict[str, str]
    """Each key's type annotation."""
    source: str
    """The source of the model's file."""

    def published(self, changes: Config | None = None) -> Config:
        return published.keys_of(self.values | self.saved | (changes or {}))


def variations_of(sections: Sequence[Section], read: Collection[str]) -> list[Variation]:
    """Return the variations of each section. `read` holds the keys that transformers' code reads."""
    found = []
    for section in sections:
        own = [*_windows(section), *_heads(section), *_absent(section)]
        # Where published configs state the rotary embedding by other keys, a change to this one would contradict them.
        own += rotary.variations(section.values) if "rope_parameters" in section.saved else []
        for key, value in section.values.items():
            # Only the outer section decides whether the head is tied.
            varied = section.name is None if key == _TIED else key in read and not _NOT_INFERENCE.search(key)
            own += _each(key, _values(key, value, section)) if varied else []
        found += [_within(section.name, variation) for variation in own]
    return found


def _within(name: str | None, variation: Variation) -> Variation:
    """Move a variation into a sub-config. A text model has the same causes as when it stands alone."""
    if name is None:
        return variation
    cause = variation.cause if name == "text_config" else f"{name}.{variation.cause}"
    moved = {"config": {name: variation.config}, "undoes": variation.undoes and {name: variation.undoes}}
    return replace(variation, name=f"{name}.{variation.name}", cause=cause, **moved)  # type: ignore[arg-type]


def _each(key: str, values: Sequence[Any]) -> list[Variation]:
    return [
        Variation(name=f"{key}={value}", cause=key, config={key: value}, key=key, first=number == 0)
        for number, value in enumerate(values)
    ]


def _values(key: str, value: Any, section: Section) -> list[Any]:
    """Return other values for a key, the likeliest to show a fault first."""
    hint = section.hints.get(key, "")
    if isinstance(value, bool) or (value is None and "bool" in hint):
        return [not value]
    if isinstance(value, str) and re.search(r"(^|_)act(ivation)?(_fn|_function|_type)?$", key):
        # The exact and the tanh form of GELU are close, so each is first replaced with SiLU.
        return sorted((name for name in _ACTIVATIONS if name != value), key=lambda name: name[:4] == value[:4])
    if isinstance(value, str) or (value is None and re.search("str|Literal", hint)):
        compared = re.findall(rf'\.{re.escape(key)} [=!]= "(\w+)"', section.source)
        return [choice for choice in dict.fromkeys([*re.findall(r"'(\w+)'", hint), *compared]) if choice != value]
    if isinstance(value, list | tuple):
        return _lists(key, list(value), section)
    if key == "q_lora_rank":
        return [None if value else 128]
    if isinstance(value, int | float) or (value is None and re.search("int|float", hint)):
        return _numbers(key, value, is_float=isinstance(value, float) or "float" in hint)
    return []


def _numbers(key: str, value: Any, *, is_float: bool) -> list[Any]:
    """Return values that are large enough to change a tiny model's output."""
    if re.search(r"eps(ilon)?$", key):
        return [0.01]
    if _BOUND.search(key) and is_float:
        return [0.5]
    if _SCALE.search(key):
        return [2 * value if value else 0.5 if is_float else 2]
    if _GROUPS.search(key):
        return [2 * (value or 1)]
    if _COUNT.search(key) and value is not None:
        return [value + 1, *[value - 1] * (value > 1 or ("shared" in key and value == 1))]
    if key == "rotary_dim" and value:
        return [value // 2]
    return []


def _lists(key: str, value: list[Any], section: Section) -> list[Any]:
    if key.endswith("limit") and len(value) == 2:
        return [[0.0, 0.05]]
    if key.endswith("only_layers") and not value:
        return [[0]]
    moved = value[-1:] + value[:-1]
    if not re.search(r"layer|block", key) or len(value) != section.values.get("num_hidden_layers") or moved == value:
        return []
    # A published key such as "every fourth layer" cannot state another order, and would contradict it.
    before, after = section.published(), section.published({key: moved})
    return [] if any(type(count) is int and after[name] != count for name, count in before.items()) else [moved]


def _windows(section: Section) -> Iterator[Variation]:
    values, key = section.values, "sliding_window"
    if key not in values:
        return
    kinds = values.get("layer_types") or []
    if values[key] and (not kinds or SLIDING in kinds):
        for off in (None, _WIDE_WINDOW):
            saved = {key: section.saved.get(key, values[key])}  # a config class may change the value as it loads it
            yield Variation(name=f"{key}={off}", cause=key, config={key: off}, first=False, undoes=saved)
    switches = {name: on for name, on in (("use_sliding_window", True), ("max_window_layers", 0)) if name in values}
    if set(kinds) == {FULL}:
        mixed = [FULL, *[SLIDING] * (len(kinds) - 1)]
        config = {key: _WINDOW, **switches, "layer_types": mixed} | dict.fromkeys(switches.keys() - {"use_" + key}, 1)
        yield Variation(name=f"{key}={_WINDOW} in some layers", cause=key, config=config)
        switches |= {"layer_types": [SLIDING] * len(kinds)}  # type: ignore[dict-item]
    yield Variation(name=f"{key}={_WINDOW}", cause=key, config={key: _WINDOW, **switches})


def _heads(section: Section) -> Iterator[Variation]:
    values = section.values
    if (
        section.name == "vision_config"
        or values.get("kv_lora_rank")
        or not (heads := values.get("num_attention_heads"))
    ):
        return
    for key in (key for key in _KEY_HEADS if values.get(key)):
        if values[key] != heads:
            yield replace(_each(key, [heads])[0], first=False, undoes={key: values[key]})
        if values[key] != 1:
            yield replace(_each(key, [1])[0], first=False)
    if "head_dim" in section.hints and "mrope_section" not in str(values.get("rope_parameters")):
        yield from _each("head_dim", [2 * (values.get("head_dim") or values["hidden_size"] // heads)])


def _absent(section: Section) -> Iterator[Variation]:
    """Leave out each published key, as a config that transformers wrote from scratch does."""
    for key in sorted(section.published().keys() - section.hints.keys()):
        if key in section.saved:
            yield Variation(
                name=f"no {key}",
                cause=f"no {key}",
                config={key: None},
                first=False,
                only_for_engines=True,
                crash_cause="a config without its published keys",
            )
