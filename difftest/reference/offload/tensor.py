"""A tensor whose values stay on disk. Each torch operation on it reads only the part that it needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.errors import CouldNotTest
from difftest.reference.offload.store import Page, Store

aten = torch.ops.aten

SLICE_BYTES = 256 << 20
"""A larger matrix, such as a head, is multiplied in slices."""
_MAX_RUNS = 1 << 14
"""A join that interleaves its parts more finely is quicker to read from a copy."""
_DATA: Any = torch.Tensor.data


class Paged(torch.Tensor):
    page: Page

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, page: Page, like: torch.Tensor, device: torch.device) -> Paged:
        """`like` gives the dtype, and the place of each element in `page`."""
        with torch.inference_mode(False):  # a view of an ordinary tensor has to be an ordinary one
            made = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        made.page = page
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @classmethod
    def spilled(cls, store: Store, tensor: torch.Tensor) -> Paged:
        """With the same strides, since they choose the kernel and so the rounding."""
        flat = tensor.detach().as_strided([extent(tensor)], [1])
        return cls(Page(store, store.spill(flat)), outline(tensor), tensor.device)

    def read(self, flat: torch.Tensor | None = None) -> torch.Tensor:
        """An ordinary tensor of the same values and strides, in `flat` if that is given."""
        if flat is None:
            flat = torch.empty(extent(self), dtype=self.dtype, device=self.device)
        self.page.read_into(flat, int(self.storage_offset()))
        return flat.as_strided(self.shape, self.stride())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        paged = value if isinstance(value, Paged) else Paged.spilled(self.page.store, value)
        _DATA.__set__(self, paged)
        self.page = paged.page

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy(force=force)
        values.flags.writeable = False  # a write to this copy would be lost without a word
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        start = int(self.storage_offset())
        copy = Paged(Page(self.page.store, self.page.runs(start, start + extent(self))), outline(self), self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Paged({[*self.shape]}, {self.dtype}, {self.device})"


def extent(tensor: torch.Tensor) -> int:
    """How many elements of storage lie from its first to its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """Its dtype, shape and strides, with no values."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # autograd does this otherwise
    if torch.Tag.inplace_view in func.tags:
        raise CouldNotTest(f"A paged weight cannot be reshaped in place, by {func}. Raise DIFFTEST_RESIDENT_GB.")
    shortcut = _view if func.is_view else _SHORTCUTS.get(func)
    if shortcut is not None and (result := shortcut(func, *args, **kwargs)) is not None:
        return result
    return _in_memory(func, args, kwargs)


def _in_memory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    paged = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Paged)}
    read = {key: tensor.read() for key, tensor in paged.items()}
    real_args, real_kwargs = tree_map_only(Paged, lambda tensor: read[id(tensor)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    for tensor in (leaf for leaf in tree_leaves(written) if isinstance(leaf, Paged)):
        tensor.page.write(read[id(tensor)].as_strided([extent(tensor)], [1]), int(tensor.storage_offset()))
    given = {id(read[key]): tensor for key, tensor in paged.items()}
    return tree_map_only(torch.Tensor, lambda tensor: given.get(id(tensor), tensor), result)


def _view(func: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(base, Paged):
        return None
    whole = torch.empty(base.page.count, dtype=base.dtype, device="meta")
    views = func(whole.as_strided(base.shape, base.stride(), base.storage_offset()), *args, **kwargs)
    if any(view.dtype != base.dtype for view in tree_leaves(views)):
        return None
    return tree_map_only(torch.Tensor, lambda view: Paged(base.page, view, base.device), views)


def _copy(func: Any, source: Paged, **kwargs: Any) -> Paged | None:
    if not source.page.store.loading:
        return None
    device = torch.empty(0, device=kwargs.pop("device", None) or source.device).device
    like, start = func(outline(source), **kwargs), int(source.storage_offset())
    if device.type == "meta" or like.stride() != source.stride():
        return None
    runs = source.page.runs(start, start + extent(source))
    if like.dtype != source.dtype:
        runs = (replace(run, through=(*run.through, like.dtype)) for run in runs)
    return Paged(Page(source.page.store, runs), like, device)


def _join(func: Any, parts: list[torch.Tensor], dim: int = 0) -> Paged | None:
    """This is how experts are fused, which then needs neither memory nor disk."""
    paged = [part for part in parts if isinstance(part, Paged) and part.is_contiguous() and part.numel()]
    if len(paged) < len(parts) or len({(part.dtype, part.device) for part in paged}) > 1:
        return None
    first = paged[0]
    like = func([outline(part) for part in paged], dim)
    outer = math.prod(like.shape[: dim % like.ndim])
    if not first.page.store.loading or not like.is_contiguous() or outer * len(paged) > _MAX_RUNS:
        return None
    shares = [(part.page, int(part.storage_offset()), part.numel() // outer) for part in paged]
    runs = (
        run
        for index in range(outer)
        for page, start, size in shares
        for run in page.runs(start + index * size, start + (index + 1) * size)
    )
    return Paged(Page(first.page.store, runs), like, first.device)


def _rows(table: Any, indices: Any) -> torch.Tensor | None:
    """`table[indices]`. Anything unusual, a bad index included, is left to torch."""
    if not isinstance(table, Paged) or not table.is_contiguous() or type(indices) is not torch.Tensor:
        return None
    if indices.dtype not in (torch.int32, torch.int64) or not table.ndim or not indices.numel():
        return None
    wanted, places = indices.unique(return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(table):
        return None
    width = math.prod(table.shape[1:])
    rows = torch.empty(len(wanted), width, dtype=table.dtype, device=table.device)
    for row, index in zip(rows, wanted.tolist(), strict=True):
        table.page.read_into(row, int(table.storage_offset()) + index * width)
    gathered = rows.view(-1, *table.shape[1:]).index_select(0, places.flatten().to(table.device))
    return gathered.view((*indices.shape, *table.shape[1:]))


def _product(func: Any, *args: torch.Tensor, **kwargs: Any) -> torch.Tensor | None:
    """`mm` or `addmm`, whose last argument is the [in, out] weight."""
    *bias, given, weight = args
    if not isinstance(weight, Paged) or isinstance(given, Paged):
        return None
    bias = [tensor.read() if isinstance(tensor, Paged) else tensor for tensor in bias]

    def times(matrix: Any, *added: torch.Tensor) -> torch.Tensor:
        with weight.page.store.room(extent(matrix), matrix.dtype, matrix.device) as room:
            return func(*added, given, matrix.read(room), **kwargs)

    if weight.nbytes <= SLICE_BYTES or weight.stride(0) != 1:
        return times(weight, *bias)
    result = given.new_empty(len(given), weight.shape[1])
    step = max(1, SLICE_BYTES // 4 // (len(weight) * weight.itemsize))
    for start in range(0, weight.shape[1], step):
        columns = (slice(None), slice(start, start + step))
        result[columns] = times(weight[columns], *(tensor.expand_as(result)[columns] for tensor in bias))
    return result


def _equal(func: Any, one: torch.Tensor, other: torch.Tensor) -> bool | None:
    """transformers compares the head with the embedding before it ties them."""
    if one.shape != other.shape or one.nbytes <= SLICE_BYTES:
        return None
    step = max(1, len(one) * SLICE_BYTES // 4 // one.nbytes)
    return all(_in_memory(func, pair, {}) for pair in zip(one.split(step), other.split(step), strict=True))


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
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
"""Each gives None where it does not apply."""
