"""Rows on disk: those of an engine's step files, and those that a replay sets aside.

They are read, not mapped. A mapping counts as the process's memory for as long as it lasts, and a long capture has
more files than a process may map.
"""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from difftest.errors import CouldNotTest
from difftest.reference.tables import Index, Lazy, Table, picked, slices


class Extent(NamedTuple):
    """A tensor's bytes in a file."""

    file: str | Spill
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def cut(self, start: int, stop: int) -> Extent:
        row = self.shape[1:]
        return Extent(
            self.file, self.offset + start * math.prod(row) * self.dtype.itemsize, self.dtype, (stop - start, *row)
        )


def joined(extents: Sequence[Extent]) -> Lazy:
    """One after the other. Their rows have one shape."""
    dtype, row = extents[0].dtype, extents[0].shape[1:]
    if any(extent.dtype != dtype for extent in extents):
        promoted = torch.cat([joined([extent])[:] for extent in extents])
        return Lazy(tuple(promoted.shape), promoted.dtype, promoted.__getitem__)
    size = math.prod(row) * dtype.itemsize
    starts = [0, *accumulate(extent.shape[0] for extent in extents)]

    def fetch(index: Index) -> torch.Tensor:
        rows = range(starts[-1])[index] if isinstance(index, slice) else index.tolist()
        if not len(rows) * size:
            return torch.empty((len(rows), *row), dtype=dtype)
        raw = np.empty(len(rows) * size, np.uint8)
        unfilled, places = raw.data, defaultdict(list)
        for start, stop in runs(rows):
            if start < 0 or stop > starts[-1]:
                raise IndexError(f"rows {start} to {stop} of {starts[-1]}")
            while start < stop:
                at = bisect_right(starts, start) - 1
                count = min(stop, starts[at + 1]) - start
                offset = extents[at].offset + (start - starts[at]) * size
                places[extents[at].file].append((offset, unfilled[: count * size]))
                start, unfilled = start + count, unfilled[count * size :]
        for file, pieces in places.items():
            _read(file, pieces)
        return torch.frombuffer(raw, dtype=dtype).view(len(rows), *row)

    return Lazy((starts[-1], *row), dtype, fetch)


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """The start and stop of each stretch of consecutive numbers."""
    if isinstance(numbers, range) and numbers.step == 1:
        return [[numbers.start, numbers.stop]] if numbers else []
    found: list[list[int]] = []
    for number in numbers:
        if found and found[-1][1] == number:
            found[-1][1] += 1
        else:
            found.append([number, number + 1])
    return found


class Spill:
    """A file with no name, so that nothing is left of it however the process ends. It lasts as long as its tables."""

    def __init__(self, folder: Path | None) -> None:
        self.size = 0
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def keep(self, table: Table) -> Lazy:
        extent = Extent(self, self.size, table.dtype, tuple(table.shape))
        for rows in slices(table):
            unwritten = table[rows].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            while unwritten:
                written = os.pwrite(self.file.fileno(), unwritten, self.size)
                self.size, unwritten = self.size + written, unwritten[written:]
        return joined([extent])

    def keep_only(self, table: Table, rows: torch.Tensor) -> Lazy:
        """The rows keep their numbers. Asking for another raises."""
        places = torch.full((len(table),), -1).index_put((rows,), torch.arange(len(rows)))
        return picked(self.keep(picked(table, rows)), places)


def _read(file: str | Spill, pieces: list[tuple[int, memoryview]]) -> None:
    descriptor = os.open(file, os.O_RDONLY) if isinstance(file, str) else file.file.fileno()
    try:
        for offset, into in pieces:
            while into:
                count = os.preadv(descriptor, [into], offset)
                if not count:
                    raise CouldNotTest(f"{file} is damaged (it is cut short). Run the case again.")
                offset, into = offset + count, into[count:]
    finally:
        if isinstance(file, str):
            os.close(descriptor)
