"""A tensor subclass whose values stay on disk.

Every torch operation on such a tensor reaches `_dispatch`. Views read nothing, and neither do casts and concatenations
while the model loads. Row lookups read only their rows, and large matmuls read a slice at a time. Any other operation
reads its operands into memory, runs there, and writes back the operands that it modified.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.errors import CouldNotTest
from difftest.reference.offload.sources import Computed
from difftest.reference.offload.store import DiskStorage, Run, WeightStore

aten = torch.ops.aten

SLICE_BYTES = 256 << 20
"""The size above which a matrix, such as the LM head, is multiplied in slices."""
_MAX_RUNS = 1 << 14
"""The most runs that a concatenation may produce. One that interleaves more finely is faster to read from a copy."""
_DATA: Any = torch.Tensor.data


class OffloadedTensor(torch.Tensor):
    """A tensor with a shape, strides and a dtype, whose values are in a `DiskStorage`."""

    backing: DiskStorage

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, backing: DiskStorage, like: torch.Tensor, device: torch.device) -> OffloadedTensor:
        """Create a view of `backing` with the dtype, shape, strides and storage offset of `like`."""
        with torch.inference_mode(False):  # a view of a non-inference tensor cannot be an inference tensor
            made = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        made.backing = backing
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def spilled(cls, store: WeightStore, tensor: torch.Tensor) -> OffloadedTensor:
        """Offload `tensor` to the spill file. The strides are kept, as they select the kernel and so the rounding."""
        flat = tensor.detach().as_strided([extent(tensor)], [1])
        return cls(DiskStorage(store, store.spill(flat)), meta_like(tensor), tensor.device)

    def read(self, flat: torch.Tensor | None = None) -> torch.Tensor:
        """Return an ordinary tensor with the same values and strides, using the buffer `flat` if it is given."""
        if flat is None:
            flat = torch.empty(extent(self), dtype=self.dtype, device=self.device)
        self.backing.read_into(flat, int(self.storage_offset()))
        return flat.as_strided(self.shape, self.stride())

    def runs(self) -> list[Run]:
        start = int(self.storage_offset())
        return [*self.backing.runs(start, start + extent(self))]

    @contextmanager
    def borrowed(self) -> Iterator[torch.Tensor]:
        """Lend the values as an ordinary tensor, which must not be changed or kept."""
        with self.backing.store.in_scratch_buffer(self.runs(), self.dtype, self.device) as flat:
            yield flat.as_strided(self.shape, self.stride())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        offloaded = value if isinstance(value, OffloadedTensor) else OffloadedTensor.spilled(self.backing.store, value)
        _DATA.__set__(self, offloaded)
        self.backing = offloaded.backing

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy(force=force)
        values.flags.writeable = False  # a write to this copy would be silently lost
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = _snapshot(self)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"OffloadedTensor({[*self.shape]}, {self.dtype}, {self.device})"


def extent(tensor: torch.Tensor) -> int:
    """Return the number of storage elements from the tensor's first element to its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the same dtype, shape and strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def slice_rows(rows: torch.Tensor) -> int:
    """Return how many rows of a matrix are multiplied at a time."""
    return len(rows) if rows.nbytes <= SLICE_BYTES else max(1, SLICE_BYTES // 4 // (rows.shape[1] * rows.itemsize))


def _snapshot(tensor: OffloadedTensor) -> OffloadedTensor:
    """Return a tensor with the same values, which a later write to `tensor` does not change."""
    return OffloadedTensor(DiskStorage(tensor.backing.store, tensor.runs()), meta_like(tensor), tensor.device)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # outside inference mode, autograd has already decomposed the operation
    if torch.Tag.inplace_view in func.tags:
        raise CouldNotTest(f"An offloaded weight cannot be reshaped in place, by {func}. Raise DIFFTEST_RESIDENT_GB.")
    shortcut = _view if func.is_view else _SHORTCUTS.get(func)
    if shortcut is not None and (result := shortcut(func, *args, **kwargs)) is not None:
        return result
    return _in_memory(func, args, kwargs)


def _in_memory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `func` on in-memory copies of the offloaded operands, and write back those that it modifies."""
    offloaded = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OffloadedTensor)}
    read = {key: tensor.read() for key, tensor in offloaded.items()}
    real_args, real_kwargs = tree_map_only(OffloadedTensor, lambda tensor: read[id(tensor)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    for tensor in (leaf for leaf in tree_leaves(written) if isinstance(leaf, OffloadedTensor)):
        tensor.backing.write(read[id(tensor)].as_strided([extent(tensor)], [1]), int(tensor.storage_offset()))
    # An in-place operation returns its operand, which must be the offloaded tensor and not the copy.
    given = {id(read[key]): tensor for key, tensor in offloaded.items()}
    return tree_map_only(torch.Tensor, lambda tensor: given.get(id(tensor), tensor), result)


def _view(func: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a view operation on a meta tensor, and return views of the same storage. The dtype must not change."""
    if not isinstance(base, OffloadedTensor):
        return None
    whole = torch.empty(base.backing.count, dtype=base.dtype, device="meta")
    views = func(whole.as_strided(base.shape, base.stride(), base.storage_offset()), *args, **kwargs)
    if any(view.dtype != base.dtype for view in tree_leaves(views)):
        return None
    return tree_map_only(torch.Tensor, lambda view: OffloadedTensor(base.backing, view, base.device), views)


def _copy(func: Any, source: OffloadedTensor, **kwargs: Any) -> OffloadedTensor | None:
    """Clone, cast or move a tensor during loading, without reading it. A cast is recorded, and applied on each read."""
    if not source.backing.store.loading:
        return None
    device = torch.empty(0, device=kwargs.pop("device", None) or source.device).device
    like = func(meta_like(source), **kwargs)
    if device.type == "meta":
        return None
    if like.stride() == source.stride():
        runs = source.runs()
    elif like.is_contiguous() and _is_computed(source):
        runs = _in_order(source)
    else:
        return None
    if like.dtype != source.dtype:
        runs = [replace(run, through=(*run.through, like.dtype)) for run in runs]
    return OffloadedTensor(DiskStorage(source.backing.store, runs), like, device)


def _is_computed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is dequantised. Such a one is rearranged on each read, since a copy would be large."""
    return isinstance(tensor, OffloadedTensor) and any(isinstance(run.source, Computed) for run in tensor.runs())


def _in_order(tensor: OffloadedTensor) -> list[Run]:
    """Return runs that give the elements of `tensor` contiguously. Stacked experts get one each."""

    def compute(piece: OffloadedTensor, device: torch.device) -> torch.Tensor:
        return piece.read(torch.empty(extent(piece), dtype=piece.dtype, device=device)).contiguous().view(-1)

    pieces = map(_snapshot, _view(aten.unbind.int, tensor) if tensor.ndim > 2 else [tensor])
    return [Run(Computed(piece.numel(), piece.dtype, partial(compute, piece)), 0, piece.numel()) for piece in pieces]


def _join(func: Any, parts: list[Any], dim: int = 0) -> OffloadedTensor | None:
    """Concatenate or stack tensors during loading by interleaving their runs.

    transformers fuses the experts' weights in this way, which then takes neither memory nor disk.
    """
    in_order = partial(_copy, aten.clone.default, memory_format=torch.contiguous_format)
    parts = [in_order(part) if not part.is_contiguous() and _is_computed(part) else part for part in parts]
    offloaded = [part for part in parts if isinstance(part, OffloadedTensor) and part.is_contiguous() and part.numel()]
    if len(offloaded) < len(parts) or len({(part.dtype, part.device) for part in offloaded}) > 1:
        return None
    first = offloaded[0]
    like = func([meta_like(part) for part in offloaded], dim)
    outer = math.prod(like.shape[: dim % like.ndim])
    if not first.backing.store.loading or not like.is_contiguous() or outer * len(offloaded) > _MAX_RUNS:
        return None
    shares = [(part.backing, int(part.storage_offset()), part.numel() // outer) for part in offloaded]
    runs = (
        run
        for index in range(outer)
        for backing, start, size in shares
        for run in backing.runs(start + index * size, start + (index + 1) * size)
    )
    return OffloadedTensor(DiskStorage(first.backing.store, runs), like, first.device)


def _rows(table: Any, indices: Any) -> torch.Tensor | None:
    """Return ``table[indices]``, reading only those rows. Unusual cases, including bad indices, are left to torch."""
    if not isinstance(table, OffloadedTensor) or not table.is_contiguous() or type(indices) is not torch.Tensor:
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not table.ndim or not indices.numel():
        return None
    wanted, places = indices.unique(return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(table):
        return None
    width = math.prod(table.shape[1:])
    rows = torch.empty(len(wanted), width, dtype=table.dtype, device=table.device)
    for row, index in zip(rows, wanted.tolist(), strict=True):
        table.backing.read_into(row, int(table.storage_offset()) + index * width)
    gathered = rows.view(-1, *table.shape[1:]).index_select(0, places.flatten().to(table.device))
    return gathered.view((*indices.shape, *table.shape[1:]))


def _product(func: Any, *args: torch.Tensor, **kwargs: Any) -> torch.Tensor | None:
    """Run `mm` or `addmm`, whose last argument is the [in, out] weight. A large weight is read in column slices."""
    *bias, given, weight = args
    if not isinstance(weight, OffloadedTensor) or isinstance(given, OffloadedTensor):
        return None
    bias = [tensor.read() if isinstance(tensor, OffloadedTensor) else tensor for tensor in bias]

    def times(matrix: Any, *added: torch.Tensor) -> torch.Tensor:
        with matrix.borrowed() as values:
            return func(*added, given, values, **kwargs)

    if weight.nbytes <= SLICE_BYTES or weight.stride(0) != 1:
        return times(weight, *bias)
    result = given.new_empty(len(given), weight.shape[1])
    step = slice_rows(meta_like(weight).T)
    for start in range(0, weight.shape[1], step):
        columns = (slice(None), slice(start, start + step))
        result[columns] = times(weight[columns], *(tensor.expand_as(result)[columns] for tensor in bias))
    return result


def _equal(func: Any, one: torch.Tensor, other: torch.Tensor) -> bool | None:
    """Compare large tensors a slice at a time. transformers compares the head with the embedding before tying them."""
    if one.shape != other.shape or one.nbytes <= SLICE_BYTES:
        return None
    step = max(1, len(one) * SLICE_BYTES // 4 // one.nbytes)
    return all(_in_memory(func, pair, {}) for pair in zip(one.split(step), other.split(step), strict=True))


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten._unsafe_view.default: _view,
    aten.cat.default: _join,
    aten.stack.default: _join,
    aten.embedding.default: lambda func, table, indices, *unused, **also_unused: _rows(table, indices),
    aten.index.Tensor: lambda func, table, indices: _rows(table, indices[0]) if len(indices) == 1 else None,
    aten.index_select.default: lambda func, table, dim, rows: (
        _rows(table, rows) if (dim, rows.ndim) == (0, 1) else None
    ),
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.equal.default: _equal,
}
"""Operation -> a handler that avoids `_in_memory`. A handler returns None if it does not apply."""
