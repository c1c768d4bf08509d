"""Track where an offloaded weight's values are: in the checkpoint's files, or in a spill file."""

from __future__ import annotations

import errno
import hashlib
import os
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

import torch

from difftest.observe import progress
from difftest.reference.disk import File, Spill, bytes_of
from difftest.reference.offload.cache import WeightCache
from difftest.reference.offload.sources import Computed, Source, Stored

_READ = 1 << 19
"""Elements converted at a time: few enough to stay in the CPU cache."""
_READ_ON_GPU = 1 << 25
_WRITE = 1 << 23


@dataclass(frozen=True)
class Run:
    """Consecutive elements of a source."""

    source: Source
    start: int
    count: int
    through: tuple[torch.dtype, ...] = ()
    """The dtypes that the values have been cast to, in order. Each cast rounds, so a read repeats them all."""

    def cut(self, start: int, stop: int) -> Run:
        return replace(self, start=self.start + start, count=stop - start)

    def read_into(self, target: torch.Tensor, store: WeightStore) -> None:
        """Read the run into the flat tensor `target`, converting to its dtype and device."""
        progress.beat()
        source, size = self.source, _READ if target.is_cpu else _READ_ON_GPU
        pieces: Iterable[torch.Tensor]
        if (held := self._in_memory(store, target.device)) is not None:
            pieces = held.split(size)
        elif isinstance(source, Computed):
            pieces = store.cache.computed(source, target.device)[self.start : self.start + self.count].split(size)
        elif target.is_cpu and {source.dtype, *self.through} == {target.dtype}:
            source.file.fill(bytes_of(target), source.cut(self.start, self.count).offset)
            return
        else:
            starts = range(0, self.count, size)
            pieces = (source.cut(self.start + at, min(size, self.count - at)).read(target.device) for at in starts)
        for piece, values in zip(target.split(size), pieces, strict=False):
            values = values.to(target.device)
            for dtype in self.through[:-1] if self.through[-1:] == (target.dtype,) else self.through:
                values = values.to(dtype)
            piece.copy_(values)

    def _in_memory(self, store: WeightStore, device: torch.device) -> torch.Tensor | None:
        if store.loading or isinstance(self.source, Computed):
            return None
        return store.cache.stored(self.source, self.start, self.count, device)


class DiskStorage:
    """The counterpart of a tensor's storage: the flat values that a weight and its views share, as a list of runs."""

    def __init__(self, store: WeightStore, runs: Iterable[Run]) -> None:
        self.store = store
        self._hold(runs)

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Yield the runs that cover elements `start` to `stop`, cut to that range."""
        for index in range(bisect_right(self._starts, start) - 1, len(self._runs)):
            first, run = self._starts[index], self._runs[index]
            if first >= stop:
                return
            yield run.cut(max(0, start - first), min(run.count, stop - first))

    def read_into(self, target: torch.Tensor, start: int) -> None:
        """Fill the flat tensor `target` with the elements from `start` on."""
        self.store.read_into(target, self.runs(start, start + len(target)))

    def write(self, values: torch.Tensor, start: int) -> None:
        """Replace the elements from `start` on. The new values are spilled: checkpoint files are never written to."""
        self._hold([*self.runs(0, start), *self.store.spill(values), *self.runs(start + len(values), self.count)])

    def _hold(self, runs: Iterable[Run]) -> None:
        self._runs = [run for run in runs if run.count]
        self._starts = [0, *accumulate(run.count for run in self._runs)]
        self.count = self._starts[-1]


class WeightStore:
    """The files, cache and scratch buffer that the reference's models share, in both dtypes."""

    def __init__(self, folder: Path | None, cache: WeightCache | None = None) -> None:
        self.cache = cache or WeightCache()
        self.spill_file: Spill | None = None
        self.loading = False
        """Whether a model is being loaded.

        During loading, casts and concatenations give offloaded tensors. Afterwards their results are activations, which
        belong in memory.
        """
        self._folder = folder or Path(tempfile.gettempdir())
        self._offsets: dict[bytes, int] = {}
        self._files: dict[Path, File] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._buffered: tuple[list[Run], torch.dtype] | None = None
        self._buffer_lock = threading.Lock()

    def spill(self, values: torch.Tensor) -> list[Run]:
        """Write flat `values` to the spill file, and return their runs. Identical pieces are stored once."""
        return [self._keep(_narrowest(piece.cpu())) for piece in values.split(_WRITE)]

    def file(self, path: Path) -> File:
        if path not in self._files:
            self._files[path] = File(os.open(path, os.O_RDONLY), str(path))
        return self._files[path]

    @contextmanager
    def in_scratch_buffer(self, runs: list[Run], dtype: torch.dtype, device: torch.device) -> Iterator[torch.Tensor]:
        """Lend the values of `runs` in a reusable buffer. Allocating memory for a weight costs more than reading it."""
        size = sum(run.count for run in runs) * dtype.itemsize
        with self._buffer_lock:
            if len(self._buffer) < size or self._buffer.device != device:
                self.free_scratch_buffer()
                with torch.inference_mode(False):
                    self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
            values = self._buffer[:size].view(dtype)
            if self._buffered != (runs, dtype):
                self._buffered = None
                self.read_into(values, runs)
                self._buffered = runs, dtype
            yield values

    def free_scratch_buffer(self) -> None:
        self._buffer, self._buffered = torch.empty(0, dtype=torch.uint8), None

    def read_into(self, target: torch.Tensor, runs: Iterable[Run]) -> None:
        """Fill `target`, one source after another: the runs of two may alternate, and each is computed only once."""
        done, by_source = 0, dict[int, list[tuple[Run, int]]]()
        for run in runs:
            by_source.setdefault(id(run.source), []).append((run, done))
            done += run.count
        for run, start in chain.from_iterable(by_source.values()):
            run.read_into(target[start : start + run.count], self)

    def _keep(self, values: torch.Tensor) -> Run:
        data = bytes_of(values)
        digest = hashlib.sha256(data).digest()
        self.spill_file = self.spill_file or Spill(self._folder)
        if digest not in self._offsets:
            try:
                self._offsets[digest] = self.spill_file.append(data)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                fix = f"Set TMPDIR to a larger disk than that of {self._folder}, or set `layers`"
                raise OSError(error.errno, f"{error.strerror} for the reference's weights. {fix}") from None
        return Run(Stored(self.spill_file, self._offsets[digest], len(values), values.dtype), 0, len(values))


def _narrowest(values: torch.Tensor) -> torch.Tensor:
    """Return float32 `values` in 16 bits, if that is lossless.

    A float32 model's weights mostly came from 16 bits. Narrowed, they have the same bytes as the 16-bit model's, and
    are spilled only once.
    """
    for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32 else ():
        if torch.equal((narrow := values.to(dtype)).float().view(torch.int32), values.view(torch.int32)):
            return narrow
    return values
