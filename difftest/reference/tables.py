"""Tensors whose rows are read or computed on demand, so that a large tensor is never entirely in memory."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Index = slice | torch.Tensor
"""A slice of rows, or a tensor of row indices."""

_SLICE = 1 << 19
"""Elements per slice. With fewer, Python's overhead grows. With more, temporaries no longer fit in the CPU cache."""


@dataclass(frozen=True)
class Lazy:
    """A tensor that can be indexed only by row, and that calls `fetch` on every access."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Index], torch.Tensor]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Index) -> torch.Tensor:
        return self.fetch(rows)


Table = torch.Tensor | Lazy
"""An ordinary or a lazy tensor. For both, ``table[:]`` gives an ordinary tensor of all rows."""


def slices(table: Table) -> list[slice]:
    """Split a table's rows into slices of about `_SLICE` elements. An empty table gives one slice."""
    rows = max(1, _SLICE // max(1, math.prod(table.shape[1:])))
    return [slice(start, start + rows) for start in range(0, max(1, len(table)), rows)]


def by_row(measure: Callable[..., torch.Tensor], *tables: Table) -> torch.Tensor:
    """Compute ``measure(*tables)`` slice by slice. `measure` must treat rows independently and give a small result."""
    if any(len(table) != len(tables[0]) for table in tables):
        raise ValueError(f"tables of {[len(table) for table in tables]} rows")
    parts = [measure(*(table[rows] for table in tables)) for rows in slices(tables[0])]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def derived(compute: Callable[..., torch.Tensor], *tables: Table) -> Lazy:
    """Return ``compute(*tables)`` as a lazy table. `compute` must treat rows independently."""
    empty = compute(*(torch.empty((0, *table.shape[1:]), dtype=table.dtype) for table in tables))
    return Lazy((len(tables[0]), *empty.shape[1:]), empty.dtype, lambda rows: compute(*(t[rows] for t in tables)))


def picked(table: Table, rows: torch.Tensor) -> Lazy:
    """Return ``table[rows]`` as a lazy table."""
    return Lazy((len(rows), *table.shape[1:]), table.dtype, lambda index: table[rows[index]])


def narrowed(table: Table, width: int) -> Table:
    """Return at most the first `width` columns."""
    return table if table.shape[1] <= width else derived(lambda rows: rows[:, :width], table)


def replaced(table: Table, where: torch.Tensor, others: Table) -> Lazy:
    """Return a lazy float32 copy of `table` in which the rows of `others` replace those where `where` is true."""
    numbers = where.cumsum(0) - 1

    def fetch(index: Index) -> torch.Tensor:
        rows, mask = table[index].to(torch.float32, copy=True), where[index]
        if mask.any():
            rows[mask] = others[numbers[index][mask]].float()
        return rows

    return Lazy(tuple(table.shape), torch.float32, fetch)


def packed(numbers: torch.Tensor | np.ndarray) -> array[Any]:
    """Convert numbers to an array for a record. Each takes four bytes there, and over thirty in a list."""
    given = np.asarray(numbers)
    code = "f" if given.dtype.kind == "f" else "i"
    return array(code, given.astype(code).tobytes())


def equal(first: Table, second: Table) -> bool:
    return first.shape == second.shape and all(torch.equal(first[rows], second[rows]) for rows in slices(first))
