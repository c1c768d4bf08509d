"""What several ranks need on a CPU: the collectives that share experts between replicas, and waits that do not spin."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from vllm.distributed.device_communicators import shm_broadcast
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from difftest.observe.wrapping import wrap

_SPIN_SECONDS = 0.002


def install() -> None:
    with contextlib.suppress(AttributeError):  # it only saves time
        wrap(shm_broadcast.SpinCondition, "__init__", _spin_briefly)


def _spin_briefly(original: Any, condition: Any, *args: Any, **kwargs: Any) -> None:
    """Shorten a reader's spin before it sleeps. On a CPU, the spin takes a core from the rank that it waits for."""
    original(condition, *args, **kwargs)
    condition.busy_loop_s = min(condition.busy_loop_s, _SPIN_SECONDS)


class Communicator(CpuCommunicator):
    """vLLM's CPU communicator, with the collectives for which each rank has its own number of rows."""

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        if sizes is None:
            return self.all_gather(input_, dim)
        rows = input_.movedim(dim, 0)
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = self.all_gather(padded, 0).split(max(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
