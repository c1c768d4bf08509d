"""Read tensors lazily from an engine's step files, and spill the reference's tensors to temporary files.

Files are read with `pread` instead of being mapped. Mapped pages count as the process's memory for as long as the
mapping lasts, and a long capture has more files than a process may map.
"""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from difftest.errors import CouldNotTest
from difftest.reference.tables import Index, Lazy, Table, picked, slices
from difftest.trace.ranges import runs


class Extent(NamedTuple):
    """The location of a contiguous tensor in a file."""

    file: str | File
    """An open file, or a path that is opened for each read."""
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def cut(self, start: int, stop: int) -> Extent:
        """Return the extent of rows `start` to `stop`."""
        row = self.shape[1:]
        offset = self.offset + start * math.prod(row) * self.dtype.itemsize
        return Extent(self.file, offset, self.dtype, (stop - start, *row))


def joined(extents: Sequence[Extent]) -> Lazy:
    """Concatenate extents along the first axis, lazily. Their rows must have the same shape.

    Extents of different dtypes are read at once, and promoted to a common dtype.
    """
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
            opened = File(os.open(file, os.O_RDONLY), file) if isinstance(file, str) else file
            for offset, buffer in pieces:
                opened.fill(buffer, offset)
        return torch.frombuffer(raw, dtype=dtype).view(len(rows), *row)

    return Lazy((starts[-1], *row), dtype, fetch)


class File:
    """An open file, which is closed when the object is garbage collected."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        weakref.finalize(self, os.close, descriptor)

    def fill(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer` with the bytes at `offset`."""
        while buffer:
            if not (count := os.preadv(self.descriptor, [buffer], offset)):
                raise CouldNotTest(f"{self.name} ends early. If it was changed during the run, run the case again.")
            buffer, offset = buffer[count:], offset + count


class Spill(File):
    """An append-only temporary file, which stays open as long as any table refers to it.

    It has no name, so nothing is left behind however the process ends.
    """

    def __init__(self, folder: Path | None) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            super().__init__(os.dup(file.fileno()), "The reference's spill file")
        self.size = 0

    def append(self, data: memoryview) -> int:
        """Write `data` at the end of the file, and return its offset."""
        offset = self.size
        while data:
            written = os.pwrite(self.descriptor, data, self.size)
            self.size, data = self.size + written, data[written:]
        return offset

    def keep(self, table: Table) -> Lazy:
        """Write `table` to the file, and return a lazy table that reads it back."""
        extent = Extent(self, self.size, table.dtype, tuple(table.shape))
        for rows in slices(table):
            self.append(bytes_of(table[rows].detach().cpu().contiguous().view(-1)))
        return joined([extent])

    def keep_only(self, table: Table, rows: torch.Tensor) -> Lazy:
        """Write only `rows`. In the returned table they keep their indices, and reading any other row raises."""
        places = torch.full((len(table),), -1).index_put((rows,), torch.arange(len(rows)))
        return picked(self.keep(picked(table, rows)), places)


def bytes_of(values: torch.Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data
