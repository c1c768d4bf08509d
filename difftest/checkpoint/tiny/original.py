"""The checkpoint that ``difftest tiny`` shrinks, matched to its transformers model if that can be built."""

from __future__ import annotations

import copy
from collections import Counter

from difftest.checkpoint.architecture import Route, suppress_errors
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.files import FLOATS
from difftest.checkpoint.keys import Config, with_value
from difftest.checkpoint.layers import text_path, text_section
from difftest.checkpoint.matching.compare import compare, is_harmless
from difftest.checkpoint.matching.explain import Fix, explain
from difftest.checkpoint.matching.meta_model import MetaModel, build_meta_model, slot
from difftest.checkpoint.matching.renames import find_renames
from difftest.checkpoint.matching.stored import stored_weights
from difftest.checkpoint.patterns import filled, numbers, pattern
from difftest.checkpoint.schemes import is_cache_scale, is_quantised, quantization_config, scheme_for
from difftest.checkpoint.tiny.sizes import SizeSolver


class Original:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.config = copy.deepcopy(contents.config)
        for section in (self.config, text_section(self.config)):
            section.pop("quantization_config", None)
            section.pop("compression_config", None)
        self.meta: MetaModel | None = None
        with suppress_errors():  # the shapes can still be worked out from the headers
            self.meta = build_meta_model(contents, trust_remote_code=False)
        tensors = {name: header for name, header in contents.tensors.items() if not is_cache_scale(name)}
        self.weights = stored_weights(tensors, self.meta.leaves if self.meta else None)
        for name, stored in list(self.weights.items()):
            if not any(map(is_quantised, stored.parts.values())) or all(map(is_harmless, stored.parts)):
                del self.weights[name]  # not quantised, so each part is a separate tensor
                self.weights |= stored_weights(stored.parts, {part.rpartition(".")[2] for part in stored.parts})
        floats = {name: header for name, header in tensors.items() if header.dtype in FLOATS}
        matrices = Counter(header.dtype for header in floats.values() if len(header.shape) > 1)
        embedded = (header.dtype for name, header in floats.items() if "embed" in name)
        self.usual_dtype = next(embedded, None) or next((dtype for dtype, _ in matrices.most_common()), "F32")
        self.defaults: Config = {}
        self.fixed_keys: list[str] = []
        """Keys that disagree with the original's tensors, and will agree with the new ones."""
        self._moved: dict[str, str] = {}
        self._fixes: list[Fix] = []
        if self.meta is not None:
            self._match_weights(self.meta)

    def _match_weights(self, meta: MetaModel) -> None:
        self.defaults = meta.model.config.to_dict()
        if not text_path(self.config):
            self.defaults = self.defaults | text_section(self.defaults)
        renames = find_renames(self.weights, compare(meta, self.weights))
        self._moved = {old: new for rename in renames for old, new in rename.moved.items()}
        renamed = {self._moved.get(name, name): stored for name, stored in self.weights.items()}
        fixes, self.meta, self.diff = explain(meta, renamed, compare(meta, renamed))
        # Shrinking changes the stated widths, so a fix to one would be out of date. Head sizes do not change.
        self._fixes = [fix for fix in fixes if not fix.stated or type(fix.value) is not int or "head_dim" in fix.key]
        self.fixed_keys = [fix.key for fix in fixes if fix not in self._fixes]

    def with_fixes(self, config: Config) -> Config:
        """Apply the config fixes. Tensors shaped by the result disagree with ``config`` as the original's do."""
        for fix in self._fixes:
            config = with_value(config, fix.key, fix.value)
        return config

    def model_for(self, config: Config) -> MetaModel | None:
        """Return the model built from ``config`` with the fixes applied, or None if there is no class to build."""
        return self.meta.rebuilt(self.with_fixes(config)) if self.meta else None

    def is_quantised(self, name: str) -> bool:
        parts = self.weights[name].parts
        return (len(parts) > 1 or name not in parts) and any(map(is_quantised, parts.values()))

    def new_shape(self, name: str, new: str, small: MetaModel | None, sizes: SizeSolver) -> tuple[int, ...] | None:
        """Return the shape of the weight ``name``, called ``new`` in the small checkpoint, or None if unknown."""
        loaded = self._moved.get(name, name)
        if small is not None and loaded in self.diff.placed:
            target = filled(pattern(loaded), numbers(new))
            if shape := _wanted(small, target, small.router.route(target)):
                found, expected = self.weights[name].shape, self.diff.placed[loaded].shape or ()
                if found is None or None in found or found == expected:
                    return shape
                if len(found) > 1 and found == (*expected[:-2], *expected[:-3:-1]):  # stored transposed
                    return (*shape[:-2], *shape[:-3:-1])
        old = self._float_shape(name)
        return None if old is None else sizes.shape(name, old)

    def tied_copies(self) -> dict[str, str]:
        """Map each stored copy of a tied parameter to the tensor that it must equal."""
        if self.meta is None:
            return {}
        stored = {self.diff.placed[name].parameter: name for name in self.weights if name in self.diff.placed}
        groups = [sorted(stored[alias] for alias in self.meta.ties[name] if alias in stored) for name in stored]
        return {name: first for first, *others in groups for name in others if not numbers(name) + numbers(first)}

    def _float_shape(self, name: str) -> tuple[int, ...] | None:
        """Return a weight's unpacked shape, or None if it cannot be determined."""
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


def _wanted(meta: MetaModel, name: str, route: Route) -> tuple[int, ...] | None:
    if not route.targets:
        return None
    if route.converter is None:
        return tuple(meta.state[route.targets[0]].shape)
    found = meta.wanted[route.targets[0]].get(slot(name, route))
    return found[1] if found else None
