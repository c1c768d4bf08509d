"""The collectives of data-parallel attention. SGLang registers them as operators for CUDA tensors only."""

import contextlib
from functools import partial
from typing import Any

import torch


def install() -> None:
    with contextlib.suppress(ImportError, AttributeError):  # no other feature needs them
        from sglang.srt.distributed import parallel_state
        from sglang.srt.layers import dp_attention

        group = parallel_state.GroupCoordinator
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_gatherv"):
            setattr(parallel_state, f"reg_{name}", partial(_in_group, getattr(group, f"_{name}")))
        parallel_state.reg_reduce_scatterv = partial(_in_group, _reduce_scatterv)
        dp_attention.memcpy_func = dp_attention.memcpy_cpu


def _in_group(collective: Any, *args: Any, group_name: str | None = None) -> None:
    """Run a collective as its operator would. The group's name is the last argument."""
    from sglang.srt.distributed.parallel_state import _groups

    *given, name = args if group_name is None else (*args, group_name)
    collective(_groups[name](), *given)


def _reduce_scatterv(group: Any, output: torch.Tensor, rows: torch.Tensor, sizes: list[int] | None) -> None:
    """Sum over the ranks, and keep this rank's rows. Gloo scatters only equal parts."""
    output.copy_(group.all_reduce(rows.clone()).split(sizes or len(output))[group.rank_in_group])
