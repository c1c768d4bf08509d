"""Move a waiting forward pass's activations and cache to disk, so that memory does not grow with the inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from difftest.reference.disk import Spill, bytes_of
from difftest.reference.offload.sources import Stored
from difftest.reference.offload.store import DiskStorage, Run, WeightStore
from difftest.reference.offload.tensor import OffloadedTensor, extent, meta_like

_LEAST_BYTES = 4096
"""A smaller tensor takes no more memory than the record of where it went."""
_NESTING = 3


class Parking:
    """The files of one forward pass."""

    def __init__(self, folder: Path | None, shared: Collection[int]) -> None:
        """`shared` has the `address` of each tensor that other passes use too."""
        self._activations, self._cache, self._shared = Spill(folder), Spill(folder), shared
        self._store = WeightStore(folder)

    @contextmanager
    def parked(self, frames: Iterable[FrameType], layer: int | None) -> Iterator[None]:
        """Empty the tensors in the local variables of `frames` for the length of the block.

        The tensors of a cache among those variables become offloaded tensors, because any layer may read them. Only
        those of `layer`, which runs next, come back into memory.
        """
        found = [value for frame in frames for value in _nested(_own_locals(frame), _NESTING)]
        caches = {id(value): value for value in found if "cache" in type(value).__name__.lower()}
        layers = [*(item for cache in caches.values() for item in enumerate(getattr(cache, "layers", None) or ()))]
        tensors = [value for value in found if type(value) is torch.Tensor]
        del found
        for _, held in layers:
            self._offload(held)
        emptied = self._empty(tensors)
        yield
        for stored, device, views in emptied:
            storage = stored.read(device).untyped_storage()
            for tensor, layout in views:
                tensor.data = tensor.new_empty(0).set_(storage, *layout)
        for table, key in (place for index, held in layers if index == layer for place in _places(held)):
            if isinstance(table[key], OffloadedTensor):
                table[key] = table[key].read()

    def _offload(self, layer: Any) -> None:
        for table, key in _places(layer):
            if type(tensor := table[key]) is torch.Tensor and tensor.nbytes >= _LEAST_BYTES:
                stored = _written(self._cache, tensor.as_strided([extent(tensor)], [1]))
                backing = DiskStorage(self._store, [Run(stored, 0, stored.count)])
                table[key] = OffloadedTensor(backing, meta_like(tensor), tensor.device)

    def _empty(self, tensors: list[torch.Tensor]) -> list[tuple[Stored, torch.device, list[tuple[torch.Tensor, Any]]]]:
        """Write each storage once, so that views of it are views again afterwards. A view keeps its base alive."""
        by_storage: dict[int, dict[int, torch.Tensor]] = {}
        for tensor in (*tensors, *(tensor._base for tensor in tensors)):
            if type(tensor) is torch.Tensor and address(tensor) not in self._shared:
                by_storage.setdefault(address(tensor), {})[id(tensor)] = tensor
        self._activations.size, emptied = 0, []
        for views in ([*found.values()] for found in by_storage.values()):
            storage, device = views[0].untyped_storage(), views[0].device
            if storage.nbytes() >= _LEAST_BYTES:
                stored = _written(self._activations, torch.empty(0, dtype=torch.uint8, device=device).set_(storage))
                emptied.append((stored, device, [(v, (v.storage_offset(), v.shape, v.stride())) for v in views]))
                for view in views:
                    view.data = view.new_empty(0)
        return emptied


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _written(file: Spill, flat: torch.Tensor) -> Stored:
    return Stored(file, file.append(bytes_of(flat.detach().cpu())), len(flat), flat.dtype)


def _own_locals(frame: FrameType) -> list[Any]:
    """Return a frame's variables, without those of an enclosing function, which other passes may share."""
    return [value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars]


def _nested(value: Any, depth: int) -> Iterator[Any]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested(item, depth - 1)


def _places(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Return each attribute of a cache's layer, and each entry of an attribute that is a dict."""
    attributes = getattr(layer, "__dict__", {})
    tables = [attributes, *(value for value in attributes.values() if isinstance(value, dict))]
    return [(table, key) for table in tables for key in table]
