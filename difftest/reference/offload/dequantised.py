"""Give transformers' loader the float weights of a quantised checkpoint, which are decoded as they are read."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.dequantise import Dequantiser
from difftest.checkpoint.files import FLOATS
from difftest.checkpoint.safetensors_file import offsets
from difftest.reference.offload.sources import Computed, Stored
from difftest.reference.offload.store import DiskStorage, Run, WeightStore
from difftest.reference.offload.tensor import OffloadedTensor
from difftest.reference.step_files import DTYPES


class DequantisedShard:
    """A stand-in for an open safetensors file. With a `store`, its floating-point tensors are offloaded."""

    def __init__(self, weights: Dequantiser, store: WeightStore | None) -> None:
        self._weights, self._store = weights, store
        self._offsets = {file: offsets(weights.folder / file) for file in {h.file for h in weights.stored.values()}}

    def __enter__(self) -> DequantisedShard:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def keys(self) -> list[str]:
        return [*self._weights.weights]

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, *self._weights.described(name))

    def get_tensor(self, name: str) -> torch.Tensor:
        weights, store = self._weights, self._store
        shape, dtype = weights.described(name)
        if store is None or not (name in weights.coded or weights.stored[name].dtype in FLOATS):
            return weights.read(name)
        like = torch.empty(shape, dtype=getattr(torch, FLOATS[dtype]), device="meta")
        if name in weights.coded:
            experts = weights.experts(name)
            count = like.numel() // len(experts)
            runs = [Run(Computed(count, like.dtype, partial(self._decode, store, name, e)), 0, count) for e in experts]
        else:
            runs = [Run(self._stored(store, name, like.numel(), like.dtype), 0, like.numel())]
        return OffloadedTensor(DiskStorage(store, runs), like, torch.device("cpu"))

    def _decode(self, store: WeightStore, weight: str, expert: int | None, device: torch.device) -> torch.Tensor:
        def part(name: str, row: int | None) -> torch.Tensor:
            header = self._weights.stored[name]
            dtype = getattr(torch, DTYPES[header.dtype])
            shape = header.shape if row is None else (1, *header.shape[1:])
            raw = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device=device)
            whole = self._stored(store, name, header.size * dtype.itemsize, torch.uint8)
            Run(whole, (row or 0) * len(raw), len(raw)).read_into(raw, store)
            return raw.view(dtype).view(shape)

        return self._weights.decode(weight, expert, part).view(-1)

    def _stored(self, store: WeightStore, name: str, count: int, dtype: torch.dtype) -> Stored:
        file = self._weights.stored[name].file
        return Stored(store.file(Path(self._weights.folder, file)), self._offsets[file][name], count, dtype)


class _Slice:
    def __init__(self, shard: DequantisedShard, name: str, shape: tuple[int, ...], dtype: str) -> None:
        self._shard, self._name, self._shape, self._dtype = shard, name, shape, dtype

    def get_shape(self) -> list[int]:
        return [*self._shape]

    def get_dtype(self) -> str:
        return self._dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._shard.get_tensor(self._name)[index]
