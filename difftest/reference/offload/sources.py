"""Where an offloaded weight's values come from: a file, or a computation on other weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from difftest.reference.disk import File, bytes_of

_TRANSFER = 1 << 25
"""Elements that pass through host memory at a time on their way to a GPU."""


@dataclass(frozen=True)
class Stored:
    """Consecutive elements in a file."""

    file: File
    offset: int
    count: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def cut(self, start: int, count: int) -> Stored:
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=count)

    def read(self, device: torch.device) -> torch.Tensor:
        values = torch.empty(self.count, dtype=self.dtype, device=device)
        if values.is_cpu:
            self.file.fill(bytes_of(values), self.offset)
            return values
        for index, piece in enumerate(values.split(_TRANSFER)):
            piece.copy_(self.cut(index * _TRANSFER, len(piece)).read(torch.device("cpu")))
        return values


@dataclass(frozen=True, eq=False)
class Computed:
    """Elements that are computed whenever they are needed, such as a dequantised weight's."""

    count: int
    dtype: torch.dtype
    compute: Callable[[torch.device], torch.Tensor]
    """Return all the elements on the given device, as a flat tensor."""

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


Source = Stored | Computed
