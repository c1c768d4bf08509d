"""The tensors that an architecture wants, as a checkpoint stores them."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
import transformers

from difftest.checkpoint.architecture import Route, Router, meta_model, model_class, suppress_errors
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.layers import TOWER, layer_count
from difftest.checkpoint.patterns import numbers
from difftest.errors import CouldNotTest

Slot = tuple[str, str | None, int | None]
"""A parameter, which of a converter's sources, and which expert: the place of one stored tensor."""

_MOST_LAYERS = 2000


class Blueprint:
    """An architecture on the meta device."""

    def __init__(self, raw: dict[str, Any], model: Any, auto_config_class: Any = None) -> None:
        self.raw, self.model, self._auto_config_class = raw, model, auto_config_class
        self.router = Router(model)
        self.state = self.router.state

    def rebuilt(self, raw: dict[str, Any]) -> Blueprint:
        """The same class under other settings. Raises whatever transformers raises."""
        config = (self._auto_config_class or type(self.model.config)).from_dict(_buildable(raw))
        if self._auto_config_class:
            return Blueprint(raw, meta_model(config), self._auto_config_class)
        with torch.device("meta"):
            return Blueprint(raw, type(self.model)._from_config(config, attn_implementation="eager"))

    @cached_property
    def wanted(self) -> dict[str, dict[Slot, tuple[str, tuple[int, ...]]]]:
        """For each parameter, the name and shape of each tensor that saving would write for it."""
        wanted: dict[str, dict[Slot, tuple[str, tuple[int, ...]]]] = defaultdict(dict)
        for name, tensor in _as_saved(self.model, self.state).items():
            route = self.router.route(name)
            for target in route.targets:
                wanted[target][slot(name, route)] = (name, tuple(tensor.shape))
        for name in self.state.keys() - wanted.keys():
            wanted[name][name, None, None] = (name, tuple(self.state[name].shape))
        return dict(wanted)

    @cached_property
    def leaves(self) -> set[str]:
        saved = (name for slots in self.wanted.values() for name, _ in slots.values())
        return {name.rpartition(".")[2] for name in (*self.state, *saved, *self.buffers)} | {"bias"}

    @cached_property
    def buffers(self) -> set[str]:
        return {name for name, _ in self.model.named_buffers(remove_duplicate=False)}

    @cached_property
    def ties(self) -> dict[str, set[str]]:
        """For each parameter, all the names that it goes by."""
        same = defaultdict(set)
        for name, tensor in self.state.items():
            same[id(tensor)].add(name)
        ties = {name: names for names in same.values() for name in names}
        for copy_name, source in (getattr(self.model, "all_tied_weights_keys", None) or {}).items():
            if copy_name in ties and source in ties:
                joined = ties[copy_name] | ties[source]
                ties.update(dict.fromkeys(joined, joined))
        return ties

    def in_tower(self, parameter: str) -> bool:
        """Only an image or a sound goes through it."""
        return bool(self._text_prefixes) and not parameter.startswith(self._text_prefixes)

    def excuses(self, name: str, attribute: str) -> bool:
        return any(re.search(each, name) for each in getattr(self.model, attribute, None) or ())

    @cached_property
    def _text_prefixes(self) -> tuple[str, ...]:
        """Empty for a model that is all text."""
        if not any(TOWER.search(key) and key.endswith("config") for key in vars(self.model.config)):
            return ()
        text = (self.model.get_decoder(), self.model.get_output_embeddings(), self.model.get_input_embeddings())
        return tuple(f"{name}." if name else "" for name, part in self.model.named_modules() if part in text)


def slot(name: str, route: Route) -> Slot:
    numbered = route.pattern is not None and "*" in route.pattern and numbers(name)
    return route.targets[0], route.pattern, numbers(name)[-1] if numbered else None


def draw(contents: Contents, trust_remote_code: bool) -> Blueprint:
    """Raises ``CouldNotTest`` if there is no class to build, and whatever transformers raises if it refuses."""
    raw = contents.config
    if (layer_count(raw) or 0) > _MOST_LAYERS:
        raise ValueError(f"it asks for {layer_count(raw):,} layers")
    named = _other_head(raw)
    if named is None:
        model_class(raw, trust_remote_code)
    if trust_remote_code and raw.get("auto_map"):
        config = transformers.AutoConfig.from_pretrained(contents.folder, trust_remote_code=True)
        return Blueprint(raw, meta_model(config, True))
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        raise CouldNotTest(f'transformers {transformers.__version__} has no config class for "{raw["model_type"]}".')
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(_buildable(raw))
    if named is not None:
        with torch.device("meta"):
            return Blueprint(raw, named._from_config(config, attn_implementation="eager"))
    return Blueprint(raw, meta_model(config), type(config))


def _other_head(raw: dict[str, Any]) -> Any:
    """The class that ``architectures`` names, if it is one of transformers' own that generates no text."""
    names = raw.get("architectures")
    if not isinstance(names, list) or not names or re.search("CausalLM|LMHead", str(names[0])):
        return None
    named = getattr(transformers, str(names[0]), None)
    if getattr(getattr(named, "config_class", None), "model_type", None) != raw.get("model_type"):
        return None
    try:
        model_class(raw)
    except CouldNotTest:
        return named
    return None if named is None or named.can_generate() else named


def _buildable(raw: dict[str, Any]) -> dict[str, Any]:
    # transformers writes an infinite float as {"__float__": "Infinity"}, and decodes it only when it reads a file.
    decode = getattr(transformers.PretrainedConfig, "_decode_special_floats", lambda content: content)
    return decode(copy.deepcopy({key: value for key, value in raw.items() if key != "quantization_config"}))


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    with suppress_errors():  # transformers 4 converts nothing, and a few converters have no reverse
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(model, {name: tensor.detach() for name, tensor in state.items()})
    return state
