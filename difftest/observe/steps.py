"""Write one step's tensors to disk as they are recorded."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from difftest.errors import Unreadable
from difftest.findings import Gap, Stage
from difftest.trace import records
from difftest.trace.capture import Span, StepPart

_LARGE = 4 << 20
"""The number of buffered bytes that triggers a write. Below it, an extra file costs more than the memory saved."""


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Make a blocking copy on the CPU, because engines overwrite their arguments and reuse their output buffers."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def dtype_name(holder: Any) -> str:
    """Return the dtype's name, such as "bfloat16", for a tensor or any other object with a `dtype`."""
    return str(holder.dtype).removeprefix("torch.")


class Step:
    """The tensors and gaps of one engine step, written as a numbered series of safetensors files."""

    def __init__(self, prefix: Path, spans: list[Span], rows: int) -> None:
        self.spans = spans
        self.rows = rows
        """The number of rows that belong to requests. Any further rows are padding."""
        self.first_row: Callable[[int], int] = lambda rows: 0
        """A tensor's number of rows -> where the step's own begin. Replicas may gather their rows into one tensor."""
        self.calls: dict[str, int] = {}
        self._prefix = prefix
        self._parts = 0
        self._part = StepPart(spans=spans)
        self._tensors: dict[str, torch.Tensor] = {}
        self._unwritten = 0
        self._recent: deque[tuple[str, torch.Tensor]] = deque(maxlen=6)

    def add(self, key: str, copy: torch.Tensor) -> None:
        """Add a tensor, or an alias if it equals a recent one: a module's output is usually the next one's input."""
        for earlier, tensor in reversed(self._recent):
            if tensor is copy or (tensor.dtype == copy.dtype and torch.equal(tensor, copy)):
                self._part.aliases[key] = earlier
                return
        self._tensors[key] = copy
        self._unwritten += copy.numel() * copy.itemsize
        self._recent.append((key, copy))

    def own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the rows of `tensor` that belong to this step's requests."""
        return tensor[self.first_row(len(tensor)) :][: self.rows]

    def gap(self, stage: Stage, location: str | None, reason: str) -> None:
        self._part.gaps.append(Gap(stage=stage, location=location, reason=reason))

    @contextmanager
    def reading(self, stage: Stage, location: str | None = None) -> Iterator[None]:
        """Record an `Unreadable` error in the block as a gap."""
        try:
            yield
        except Unreadable as error:
            self.gap(stage, location, str(error))

    def flush_if_large(self) -> None:
        if self._unwritten > _LARGE:
            self.flush()

    def flush(self) -> None:
        if self._parts and not (self._tensors or self._part.aliases or self._part.gaps):
            return
        with records.atomically(Path(f"{self._prefix}-{self._parts:04}.safetensors")) as partial:
            save_file(self._tensors, partial, metadata={"step": records.dumps(self._part)})
        self._parts += 1
        self._part, self._tensors, self._unwritten = StepPart(spans=[]), {}, 0
