"""The collectives of data-parallel attention. SGLang registers them as operators for CUDA tensors only."""

import contextlib


def install() -> None:
    with contextlib.suppress(ImportError, AttributeError):  # no other feature needs them
        from sglang.srt.distributed.parallel_state import GroupCoordinator
        from sglang.srt.layers import dp_attention

        GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
        GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
        dp_attention.memcpy_func = dp_attention.memcpy_cpu
