"""Build a checkpoint's model on the meta device, and list the tensors that it expects in the files."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
import transformers

from difftest.checkpoint.architecture import Route, Router, model_class, on_meta, suppress_errors
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.layers import TOWER, layer_count
from difftest.checkpoint.patterns import numbers
from difftest.errors import CouldNotTest

Slot = tuple[str, str | None, int | None]
"""The destination of one stored tensor: the parameter, the converter's source pattern and the expert index."""

_MAX_LAYERS = 2000


class MetaModel:
    """A model on the meta device, with ``raw``, the content of the config.json that it was built from.

    ``auto_config_class`` is set if the model must be rebuilt through its Auto class, which may pass the model only the
    text section of the config.
    """

    def __init__(self, raw: dict[str, Any], model: Any, auto_config_class: Any = None) -> None:
        self.raw, self.model, self._auto_config_class = raw, model, auto_config_class
        self.router = Router(model)
        self.state = self.router.state

    def rebuilt(self, raw: dict[str, Any]) -> MetaModel:
        """Build the same class from another config. Raises whatever transformers raises."""
        config = (self._auto_config_class or type(self.model.config)).from_dict(_buildable(raw))
        if self._auto_config_class:
            return MetaModel(raw, on_meta(config), self._auto_config_class)
        with torch.device("meta"):
            return MetaModel(raw, type(self.model)._from_config(config, attn_implementation="eager"))

    @cached_property
    def wanted(self) -> dict[str, dict[Slot, tuple[str, tuple[int, ...]]]]:
        """The name and shape of each tensor that saving would write, by parameter and slot."""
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
        """The last components of the model's tensor names, such as ``weight`` and ``A_log``."""
        saved = (name for slots in self.wanted.values() for name, _ in slots.values())
        return {name.rpartition(".")[2] for name in (*self.state, *saved, *self.buffers)} | {"bias"}

    @cached_property
    def buffers(self) -> set[str]:
        return {name for name, _ in self.model.named_buffers(remove_duplicate=False)}

    @cached_property
    def ties(self) -> dict[str, set[str]]:
        """All the names of each parameter, of which a tied parameter has several."""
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
        """Return whether a parameter is outside the text model, so that only images or audio use it."""
        return bool(self._text_prefixes) and not parameter.startswith(self._text_prefixes)

    def ignores(self, name: str, attribute: str) -> bool:
        """Return whether ``name`` matches a pattern in ``attribute``, one of the model's ``_keys_to_ignore_*``."""
        return any(re.search(each, name) for each in getattr(self.model, attribute, None) or ())

    @cached_property
    def _text_prefixes(self) -> tuple[str, ...]:
        """The name prefixes of the text model's modules, or () for a text-only model."""
        if not any(TOWER.search(key) and key.endswith("config") for key in vars(self.model.config)):
            return ()
        text = (self.model.get_decoder(), self.model.get_output_embeddings(), self.model.get_input_embeddings())
        return tuple(f"{name}." if name else "" for name, part in self.model.named_modules() if part in text)


def slot(name: str, route: Route) -> Slot:
    numbered = route.pattern is not None and "*" in route.pattern and numbers(name)
    return route.targets[0], route.pattern, numbers(name)[-1] if numbered else None


def build_meta_model(contents: Contents, trust_remote_code: bool) -> MetaModel:
    """Build a checkpoint's model on the meta device.

    Raises ``CouldNotTest`` if there is no class to build, and whatever transformers raises if it rejects the config.
    """
    raw = contents.config
    if (layer_count(raw) or 0) > _MAX_LAYERS:
        raise ValueError(f"it asks for {layer_count(raw):,} layers")
    named = _other_head(raw)
    if named is None:
        model_class(raw, trust_remote_code)
    if trust_remote_code and raw.get("auto_map"):
        config = transformers.AutoConfig.from_pretrained(contents.folder, trust_remote_code=True)
        return MetaModel(raw, on_meta(config, True))
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        raise CouldNotTest(f'transformers {transformers.__version__} has no config class for "{raw["model_type"]}".')
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(_buildable(raw))
    if named is not None:
        with torch.device("meta"):
            return MetaModel(raw, named._from_config(config, attn_implementation="eager"))
    return MetaModel(raw, on_meta(config), type(config))


def _other_head(raw: dict[str, Any]) -> Any:
    """Return the class that ``architectures`` names, if it is a transformers class that does not generate text."""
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
