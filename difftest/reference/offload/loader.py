"""Let transformers' own loader build a model of paged weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils

from difftest.checkpoint.safetensors_file import offsets
from difftest.observe.wrapping import wrapped
from difftest.reference.disk import File
from difftest.reference.offload.store import Page, Run, Store
from difftest.reference.offload.tensor import Paged

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def paging(store: Store, small: int) -> Iterator[None]:
    """Around `from_pretrained`. Parameters of up to `small` bytes, and buffers, stay in memory.

    The loader is handed paged tensors, which pass through most conversions unread. What comes out of the others, or
    out of a pickle, is spilled as it is registered.
    """

    def place_parameter(module: torch.nn.Module, name: str, given: Any) -> Any:
        values: torch.Tensor
        if isinstance(given, Paged) and given.nbytes <= small:
            values = given.read()
        # A first registration is the module's own placeholder.
        elif type(given) is torch.nn.Parameter and given.nbytes > small and not given.is_meta and hasattr(module, name):
            values = Paged.spilled(store, given)
        else:
            return None
        return _marked_like(given, torch.nn.Parameter(values, given.requires_grad))

    def place_buffer(module: torch.nn.Module, name: str, given: Any) -> Any:
        return _marked_like(given, given.read()) if isinstance(given, Paged) else None

    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(place_parameter))
        stack.enter_context(torch.nn.modules.module.register_module_buffer_registration_hook(place_buffer))
        if hasattr(modeling_utils, "safe_open"):  # `state_dict=` is public, but rules out a folder
            stack.enter_context(wrapped(modeling_utils, "safe_open", partial(_Shard, store)))
        if _ONE_AT_A_TIME not in os.environ:  # threads would convert far ahead of what is registered
            os.environ[_ONE_AT_A_TIME] = "1"
            stack.callback(os.environ.pop, _ONE_AT_A_TIME)
        store.loading = True
        stack.callback(setattr, store, "loading", False)
        yield


def _marked_like(given: torch.Tensor, new: Any) -> Any:
    """Without its mark, transformers would initialise a loaded weight afresh."""
    vars(new).update({key: value for key, value in vars(given).items() if key not in ("page", "_is_param")})
    return new


class _Shard:
    """An open safetensors file whose floats come out paged."""

    def __init__(self, store: Store, safe_open: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        self._store, self._opened = store, safe_open(path, *args, **kwargs)
        self._file, self._offsets = File(os.open(path, os.O_RDONLY), str(path)), offsets(Path(path))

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
        page = Page(self._store, [Run(self._file, self._offsets[name], like.numel(), dtype)])
        return _Slice(stored, Paged(page, like, torch.device("cpu")))

    def get_tensor(self, name: str) -> torch.Tensor:
        found = self.get_slice(name)
        return found[...] if isinstance(found, _Slice) else self._opened.get_tensor(name)


class _Slice:
    def __init__(self, stored: Any, tensor: Paged) -> None:
        self._stored, self._tensor = stored, tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index].clone()  # a page of its own, in case it loads into two parameters
