"""Observe SGLang's data-parallel attention, in which replicas keep their own attention and share everything else.

Every rank runs every step, with or without requests. An MLP takes the rows of all replicas, and its output is summed
over all ranks afterwards. So no hook may start a collective unless the ranks that record nothing start it too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from difftest.errors import Unreadable
from difftest.findings import Stage
from difftest.observe.calls import StreamReader, returned_values
from difftest.observe.probe import Probe
from difftest.observe.structure import find_points, is_bare_norm
from difftest.observe.wrapping import wrap

_SHARED = "Under data-parallel attention its output is spread over all replicas. It is judged with its block."
_SAMPLED_ONLY = "Under data-parallel attention, only the logits of the rows that are sampled from were compared."


class Streams:
    """A `StreamReader`. After `read_in_every_step`, it gives the value that was read when the block returned."""

    def __init__(self, read: StreamReader) -> None:
        self._read, self._ahead = read, False
        self._last: torch.Tensor | Unreadable | None = None

    def __call__(self, output: Any, arguments: Iterable[Any]) -> torch.Tensor | None:
        if isinstance(self._last, Unreadable):
            raise self._last
        return self._last if self._ahead else self._read(output, arguments)

    def read_in_every_step(self, model: torch.nn.Module) -> None:
        self._ahead = True
        for block in (point for point in find_points(model) if point.kind == "block"):
            wrap(model.get_submodule(block.name), "forward", self._after_block)

    def _after_block(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            self._last = self._read(next(iter(returned_values(result)), None), [*args, *kwargs.values()])
        except Unreadable as error:
            self._last = error
        return result


def install(probe: Probe, streams: Streams) -> None:
    streams.read_in_every_step(probe.model)
    for point in find_points(probe.model):
        if point.block and not _is_local(probe.model.get_submodule(point.name)):
            probe.unseen_outputs[point.name] = _SHARED


def _is_local(part: torch.nn.Module) -> bool:
    """Return whether a block's part is a norm, or keeps a cache, so that a replica's own ranks give its output."""
    kinds = [type(module).__name__.lower() for module in part.modules()]
    return is_bare_norm(part) or "norm" in kinds[0] or hasattr(part, "conv1d") or any("attention" in k for k in kinds)


def begin(probe: Probe, batch: Any) -> None:
    """Tell the step where its rows are among those of all replicas. SGLang pads the batch later, in its forward."""
    assert probe.step is not None
    replica = probe.launch.parallel.place(probe.rank).replica

    def first_row(rows: int) -> int:
        return sum(batch.global_num_tokens_cpu[:replica]) if rows == batch.global_dp_buffer_len else 0

    probe.step.first_row = first_row
    probe.step.gap(Stage.LOGITS, None, _SAMPLED_ONLY)
