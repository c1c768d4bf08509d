"""The checkpoint that ``difftest tiny`` imitates, with what transformers can tell about it."""

from __future__ import annotations

import copy
from collections import Counter

from difftest.checkpoint.architecture import Route, suppress_errors
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.files import FLOATS
from difftest.checkpoint.fit.blueprint import Blueprint, draw, slot
from difftest.checkpoint.fit.compare import compare, is_harmless
from difftest.checkpoint.fit.explain import Fix, explain
from difftest.checkpoint.fit.renames import find_renames
from difftest.checkpoint.fit.stored import stored_weights
from difftest.checkpoint.keys import Config, with_value
from difftest.checkpoint.layers import text_path, text_section
from difftest.checkpoint.patterns import filled, numbers, pattern
from difftest.checkpoint.schemes import holds_codes, is_cache_scale, quantization_config, scheme_for
from difftest.checkpoint.tiny.sizes import Sizes


class Original:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.config = copy.deepcopy(contents.config)
        for section in (self.config, text_section(self.config)):
            section.pop("quantization_config", None)
            section.pop("compression_config", None)
        self.blueprint: Blueprint | None = None
        with suppress_errors():  # the shapes can still be worked out from the headers
            self.blueprint = draw(contents, trust_remote_code=False)
        tensors = {name: header for name, header in contents.tensors.items() if not is_cache_scale(name)}
        self.weights = stored_weights(tensors, self.blueprint.leaves if self.blueprint else None)
        for name, stored in list(self.weights.items()):
            if not any(map(holds_codes, stored.parts.values())) or all(map(is_harmless, stored.parts)):
                del self.weights[name]  # not an encoding after all, so each part is a tensor of its own
                self.weights |= stored_weights(stored.parts, {part.rpartition(".")[2] for part in stored.parts})
        floats = {name: header for name, header in tensors.items() if header.dtype in FLOATS}
        matrices = Counter(header.dtype for header in floats.values() if len(header.shape) > 1)
        embedded = (header.dtype for name, header in floats.items() if "embed" in name)
        self.usual_dtype = next(embedded, None) or next((dtype for dtype, _ in matrices.most_common()), "F32")
        self.defaults: Config = {}
        self.healed: list[str] = []
        """Keys that disagree with the original's tensors, and will agree with the new ones."""
        self._moved: dict[str, str] = {}
        self._fixes: list[Fix] = []
        if self.blueprint is not None:
            self._fit(self.blueprint)

    def _fit(self, blueprint: Blueprint) -> None:
        self.defaults = blueprint.model.config.to_dict()
        if not text_path(self.config):
            self.defaults = self.defaults | text_section(self.defaults)
        renames = find_renames(self.weights, compare(blueprint, self.weights))
        self._moved = {old: new for rename in renames for old, new in rename.moved.items()}
        renamed = {self._moved.get(name, name): stored for name, stored in self.weights.items()}
        fixes, self.blueprint, self.fit = explain(blueprint, renamed, compare(blueprint, renamed))
        # A stated width is about to change, and with it the value that would mend it. A head size is not.
        self._fixes = [fix for fix in fixes if not fix.stated or type(fix.value) is not int or "head_dim" in fix.key]
        self.healed = [fix.key for fix in fixes if fix not in self._fixes]

    def mended(self, config: Config) -> Config:
        """What the tensors were made with. Shaping them by this keeps their quarrel with the config."""
        for fix in self._fixes:
            config = with_value(config, fix.key, fix.value)
        return config

    def shapes_under(self, config: Config) -> Blueprint | None:
        return self.blueprint.rebuilt(self.mended(config)) if self.blueprint else None

    def is_quantised(self, name: str) -> bool:
        parts = self.weights[name].parts
        return (len(parts) > 1 or name not in parts) and any(map(holds_codes, parts.values()))

    def new_shape(self, name: str, new: str, small: Blueprint | None, sizes: Sizes) -> tuple[int, ...] | None:
        loaded = self._moved.get(name, name)
        if small is not None and loaded in self.fit.placed:
            target = filled(pattern(loaded), numbers(new))
            if shape := _wanted(small, target, small.router.route(target)):
                found, expected = self.weights[name].shape, self.fit.placed[loaded].shape or ()
                if found is None or None in found or found == expected:
                    return shape
                if len(found) > 1 and found == (*expected[:-2], *expected[:-3:-1]):  # stored the other way round
                    return (*shape[:-2], *shape[:-3:-1])
        old = self._float_shape(name)
        return None if old is None else sizes.shape(name, old)

    def tied_copies(self) -> dict[str, str]:
        """Stored copies of a tied parameter, each with the tensor that it must equal."""
        if self.blueprint is None:
            return {}
        stored = {self.fit.placed[name].parameter: name for name in self.weights if name in self.fit.placed}
        groups = [sorted(stored[twin] for twin in self.blueprint.ties[name] if twin in stored) for name in stored]
        return {name: first for first, *others in groups for name in others if not numbers(name) + numbers(first)}

    def _float_shape(self, name: str) -> tuple[int, ...] | None:
        stored = self.weights[name]
        if stored.shape is not None and None not in stored.shape:
            return tuple(size or 0 for size in stored.shape)
        roles, described = stored.roles(name), quantization_config(self.contents.config)
        scheme = None
        with suppress_errors():  # an unknown or malformed scheme gives no information
            scheme = scheme_for(described[1], [name.removesuffix(".weight")]) if described else None
        if (words := roles.get("weight_packed")) and len(words.shape) == 2:
            bits = scheme.bits if scheme else 4
            return words.shape[0], words.shape[1] * (8 if words.dtype == "U8" else 32) // bits
        if scheme and stored.shape and (words := roles.get("qweight")):
            return stored.shape[0] or 0, words.shape[0] * (32 // scheme.bits if scheme.layout == "gptq" else 1)
        return None


def _wanted(blueprint: Blueprint, name: str, route: Route) -> tuple[int, ...] | None:
    if not route.targets:
        return None
    if route.converter is None:
        return tuple(blueprint.state[route.targets[0]].shape)
    found = blueprint.wanted[route.targets[0]].get(slot(name, route))
    return found[1] if found else None
