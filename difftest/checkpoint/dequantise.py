"""See a quantised checkpoint as one of floats: the weights that an engine's kernels should compute with."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from difftest.checkpoint.decoding import decoded
from difftest.checkpoint.files import headers, read_config
from difftest.checkpoint.folder import CONFIG, SINGLE, listing, read_json, side_files, write_json
from difftest.checkpoint.layers import text_section
from difftest.checkpoint.safetensors_file import LENGTH, TensorHeader
from difftest.checkpoint.schemes import UnknownLayout, is_cache_scale, is_quantised, quantization_config, weight_of
from difftest.errors import CouldNotTest, stop_if_exhausted

_SOURCE = "difftest-quantised-source.json"

PartReader = Callable[[str, int | None], torch.Tensor]
"""Return a stored tensor by its name. Given an index too, return only that row, as a tensor of one row."""


def dequantised(folder: Path, out: Path) -> Path | None:
    """Describe the float checkpoint in ``out``, and return ``out``. Return None if nothing in ``folder`` is quantised.

    ``out`` gets the config, the tokenizer's files and the header of a weights file. It holds no weights, so only a
    loader that asks `source_of` can load it, and any other fails.
    """
    if (weights := Dequantiser.of(folder)) is None:
        return None
    entries, end = {}, 0
    for name in weights.weights:
        shape, dtype = weights.described(name)
        start, end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / SINGLE).write_bytes(LENGTH.pack(len(text := json.dumps(entries).encode())) + text)
        _copy_side_files(folder, read_config(folder), out)
        write_json(out / _SOURCE, {"folder": str(folder.absolute())})
    except OSError as error:
        raise CouldNotTest(f"Cannot write the config of {folder} to {out}: {error}") from error
    return out


def source_of(folder: Path) -> Path | None:
    """Return the quantised checkpoint that ``folder`` stands for, if `dequantised` wrote it."""
    return Path(read_json(folder / _SOURCE)["folder"]) if (folder / _SOURCE).exists() else None


class Dequantiser:
    """The float weights of one quantised checkpoint, each decoded when it is asked for."""

    def __init__(self, folder: Path, settings: Any, stored: dict[str, TensorHeader], coded: set[str]) -> None:
        self.folder, self.stored, self.coded = folder, stored, coded
        self.weights = _grouped(stored, coded)
        """Each tensor of the float checkpoint -> the stored tensors that it is made of. Some are not `coded`."""
        self._settings = settings
        self._shapes: dict[object, tuple[int, ...]] = {}

    @classmethod
    def of(cls, folder: Path) -> Dequantiser | None:
        """Return None if ``folder`` is not quantised, or stores no quantised tensor."""
        described, stored = quantization_config(read_config(folder)), headers(folder)
        coded = {weight_of(name) or name for name, header in stored.items() if is_quantised(header)}
        return cls(folder, described[1], stored, coded) if described is not None and coded else None

    def described(self, weight: str) -> tuple[tuple[int, ...], str]:
        """Return a weight's shape and its safetensors dtype. Of weights that are stored alike, one is decoded."""
        if weight not in self.coded:
            return self.stored[weight].shape, self.stored[weight].dtype
        if (kind := self._kind(weight)) not in self._shapes:
            experts = self.experts(weight)
            shape = tuple(self.decode(weight, experts[0], self._part).shape)
            self._shapes[kind] = shape if experts[0] is None else (len(experts), *shape[1:])
        return self._shapes[kind], "F32"

    def experts(self, weight: str) -> Sequence[int | None]:
        """Return the index of each expert of a stacked weight, which are decoded one at a time, or else [None]."""
        largest = max((self.stored[name] for name in self.weights[weight]), key=lambda header: header.size)
        return [None] if weight.endswith(".weight") or len(largest.shape) < 3 else range(largest.shape[0])

    def decode(self, weight: str, expert: int | None, part: PartReader) -> torch.Tensor:
        """Return a `coded` weight in float32, or one of its `experts` as [1, ...]."""
        stacked = (len(self.experts(weight)),)
        tensors = {n: part(n, expert if self.stored[n].shape[:1] == stacked else None) for n in self.weights[weight]}
        try:
            values = decoded(weight, tensors, self._settings)
            shape = self._shapes.get(self._kind(weight), values.shape)
            if values.shape != (shape if expert is None else (1, *shape[1:])):
                raise ValueError("its shape is not that of the weights that are stored like it")
        except UnknownLayout as layout:
            reason = f"difftest cannot dequantise {weight}. It does not know {layout}."
            raise CouldNotTest(f"{self.folder}: {reason}") from layout
        except (KeyError, RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
            stop_if_exhausted(error)
            reason = f"the tensors of {weight} do not fit the quantisation config. Run `difftest check` for details."
            raise CouldNotTest(f"{self.folder}: {reason}") from error
        return values

    def read(self, weight: str) -> torch.Tensor:
        """Return any tensor of the float checkpoint, in float32 unless it is of integers."""
        if weight not in self.coded:
            tensor = self._part(weight, None)
            return tensor.float() if tensor.is_floating_point() else tensor
        pieces = [self.decode(weight, expert, self._part) for expert in self.experts(weight)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _kind(self, weight: str) -> object:
        parts = ((re.sub(r"\d+", "", name), self.stored[name]) for name in self.weights[weight])
        return frozenset((name, header.shape, header.dtype) for name, header in parts)

    def _part(self, name: str, row: int | None) -> torch.Tensor:
        path = self.folder / self.stored[name].file  # a weight's parts may be in different shards
        try:
            with safe_open(path, "pt") as shard:
                return shard.get_tensor(name) if row is None else shard.get_slice(name)[row : row + 1]
        except (OSError, SafetensorError) as error:
            stop_if_exhausted(error)
            raise CouldNotTest(f"Cannot read {name} from {path}: {error}") from error


def _grouped(stored: dict[str, TensorHeader], coded: set[str]) -> dict[str, list[str]]:
    """Group tensor names by the weight that they belong to. KV cache scales are dropped."""
    groups = defaultdict(list)
    for name in stored:
        if not is_cache_scale(name):
            owner = weight_of(name)
            groups[owner if owner in coded else name].append(name)
    return groups


def _copy_side_files(folder: Path, config: dict[str, Any], out: Path) -> None:
    for name in side_files(listing(folder)):
        if "quant" not in name or not name.endswith(".json"):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, out / name)
    for section in (config, text_section(config)):
        for key in ("quantization_config", "compression_config"):
            section.pop(key, None)
        section.update({key: "float32" for key in ("dtype", "torch_dtype") if key in section})
    write_json(out / CONFIG, config)
