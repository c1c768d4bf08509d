"""Read the static scales that a checkpoint stores for activations, weights and the K/V cache."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from safetensors import safe_open

from difftest.checkpoint.files import headers
from difftest.checkpoint.layers import text_layers
from difftest.checkpoint.safetensors_file import TensorHeader
from difftest.checkpoint.schemes import is_quantised

_CACHE_SCALE = re.compile(r"\.(?:(k|v|q|kv)_scale|(k|v|q)_proj\.output_scale)$")
_LETTERS = {"key": ("k", "kv"), "latent": ("k", "kv"), "value": ("v", "kv", "k"), "query": ("q",)}
"""Cache kind -> the scales that serve for it, in order of preference."""


class StoredScales:
    """A checkpoint's scales. Each is read when it is first asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._values: dict[str, list[float]] = {}

    @cached_property
    def _headers(self) -> dict[str, TensorHeader]:
        return headers(self._folder)

    @cached_property
    def _cache_tensors(self) -> dict[tuple[int, str], str]:
        matches = ((_CACHE_SCALE.search(name), name, layer) for name, layer in text_layers(self._headers).items())
        return {(layer, match[1] or match[2]): name for match, name, layer in matches if match}

    def values(self, tensor: str) -> list[float]:
        if tensor not in self._values:
            with safe_open(self._folder / self._headers[tensor].file, "pt") as shard:
                self._values[tensor] = shard.get_tensor(tensor).float().flatten().tolist()
        return self._values[tensor]

    def cache_tensor(self, layer: int, kind: str) -> str | None:
        """Return the name of the tensor with a layer's scale for keys, values, latent rows or queries."""
        return next(filter(None, (self._cache_tensors.get((layer, letter)) for letter in _LETTERS[kind])), None)

    def any_quantised(self, tensors: Iterable[str]) -> bool:
        return any(is_quantised(self._headers[name]) for name in tensors if name in self._headers)

    def rows(self, tensors: Iterable[str]) -> int | None:
        """Return the number of outputs of a weight that is stored as one matrix."""
        shapes = [self._headers[name].shape for name in tensors if name.endswith((".weight", ".weight_packed"))]
        return shapes[0][0] if len(shapes) == 1 else None

    def input_scale(self, tensors: list[str]) -> tuple[float | None, float | None]:
        """Return the input's scale and zero point for a weight's tensors. Experts share the largest of their scales."""
        scales = [value for name in tensors if name.endswith("input_scale") for value in self.values(name)]
        inverses = [value for name in tensors if name.endswith("input_global_scale") for value in self.values(name)]
        zeros = (self.values(name)[0] for name in tensors if name.endswith("input_zero_point"))
        usable = [scale for scale in (*scales, *(1 / value for value in inverses if value)) if scale > 0]
        return max(usable, default=None), next(zeros, None)

    def weight_scales(self, tensors: Iterable[str]) -> dict[str, float]:
        """Return those of `tensors` that are the one scale of a whole weight, with their values."""
        named = (name for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv")))
        return {name: self.values(name)[0] for name in named if self._headers[name].size == 1}
