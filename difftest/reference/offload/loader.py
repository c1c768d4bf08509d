"""Make transformers' loader build a model with offloaded weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils

from difftest.checkpoint.dequantise import Dequantiser, source_of
from difftest.checkpoint.safetensors_file import offsets
from difftest.observe import progress
from difftest.observe.wrapping import wrapped
from difftest.reference.offload.dequantised import DequantisedShard
from difftest.reference.offload.sources import Stored
from difftest.reference.offload.store import DiskStorage, Run, WeightStore
from difftest.reference.offload.tensor import OffloadedTensor

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_NO_ASYNC_LOAD = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def reading(folder: Path, store: WeightStore | None, small: int) -> Iterator[None]:
    """Make `from_pretrained` load `folder`: dequantising if it stands for a quantised one, offloading to `store`."""
    with ExitStack() as stack:
        if store is not None:
            stack.enter_context(_offloading(store, small))
        if (source := source_of(folder)) and (weights := Dequantiser.of(source)):
            shard = DequantisedShard(weights, store)

            def open_shard(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
                return shard if Path(path).parent == folder else original(path, *args, **kwargs)

            stack.enter_context(wrapped(modeling_utils, "safe_open", open_shard))
        yield


@contextmanager
def _offloading(store: WeightStore, small: int) -> Iterator[None]:
    """Offload the parameters that `from_pretrained` loads. Buffers and parameters up to `small` bytes stay in memory.

    `safe_open` is wrapped so that the loader receives offloaded tensors, which pass through most weight conversions
    without being read. An ordinary tensor, from another conversion or from a pickle, is written to the spill file when
    it is registered as a parameter.
    """

    def place_parameter(module: torch.nn.Module, name: str, given: Any) -> Any:
        progress.beat()
        values: torch.Tensor
        if isinstance(given, OffloadedTensor) and given.nbytes <= small:
            values = given.read()
        # The first registration of a name is the placeholder from the module's constructor, and is not spilled.
        elif type(given) is torch.nn.Parameter and given.nbytes > small and not given.is_meta and hasattr(module, name):
            values = OffloadedTensor.spilled(store, given)
        else:
            return None
        return _with_attributes_of(given, torch.nn.Parameter(values, given.requires_grad))

    def place_buffer(module: torch.nn.Module, name: str, given: Any) -> Any:
        return _with_attributes_of(given, given.read()) if isinstance(given, OffloadedTensor) else None

    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(place_parameter))
        stack.enter_context(torch.nn.modules.module.register_module_buffer_registration_hook(place_buffer))
        if hasattr(modeling_utils, "safe_open"):  # the public `state_dict=` cannot be used with a folder
            stack.enter_context(wrapped(modeling_utils, "safe_open", partial(_Shard, store)))
        # Loader threads would convert many weights in memory before any is registered and spilled.
        if _NO_ASYNC_LOAD not in os.environ:
            os.environ[_NO_ASYNC_LOAD] = "1"
            stack.callback(os.environ.pop, _NO_ASYNC_LOAD)
        store.loading = True
        stack.callback(setattr, store, "loading", False)
        yield


def _with_attributes_of(given: torch.Tensor, new: Any) -> Any:
    """Copy `given`'s attributes to `new`. Without its "loaded" flag, transformers would initialise the weight again."""
    vars(new).update({key: value for key, value in vars(given).items() if key not in ("backing", "_is_param")})
    return new


class _Shard:
    """A wrapper of an open safetensors file that returns floating-point tensors offloaded."""

    def __init__(self, store: WeightStore, safe_open: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        self._store, self._opened = store, safe_open(path, *args, **kwargs)
        self._file, self._offsets = store.file(Path(path)), offsets(Path(path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> _Shard:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.__exit__(*exception)

    def get_slice(self, name: str) -> Any:
        stored = self._opened.get_slice(name)
        if (dtype := _DTYPES.get(stored.get_dtype())) is None:
            return stored
        like = torch.empty(stored.get_shape(), dtype=dtype, device="meta")
        source = Stored(self._file, self._offsets[name], like.numel(), dtype)
        backing = DiskStorage(self._store, [Run(source, 0, source.count)])
        return _Slice(stored, OffloadedTensor(backing, like, torch.device("cpu")))

    def get_tensor(self, name: str) -> torch.Tensor:
        found = self.get_slice(name)
        return found[...] if isinstance(found, _Slice) else self._opened.get_tensor(name)


class _Slice:
    """A wrapper of a safetensors slice whose indexing returns an offloaded tensor."""

    def __init__(self, stored: Any, tensor: OffloadedTensor) -> None:
        self._stored, self._tensor = stored, tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        # The clone has separate storage, in case the tensor loads into two parameters.
        return self._tensor[index].clone()
