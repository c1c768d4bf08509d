"""Faults of pipeline, expert and data parallelism. Each patch runs in every rank, and picks the ranks that it harms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.detection.planted import cache
from benchmarks.detection.planted.parts import around, block, change_result, is_vllm

_SENT = ("hidden_states", "residual")


def stage_drops_residual(model: Any) -> None:
    _change_received(model, lambda received: received["residual"].zero_())


def stage_receives_bfloat16(model: Any) -> None:
    _change_received(model, lambda sent: [sent[name].copy_(sent[name].bfloat16()) for name in _SENT])


def stage_shifts_rows(model: Any) -> None:
    def shift(received: dict[str, torch.Tensor]) -> None:
        if 1 < len(hidden := received["hidden_states"]) < 5:
            hidden.copy_(hidden.roll(1, 0))

    _change_received(model, shift)


def last_stage_values_scaled(model: Any) -> None:
    if hasattr(block(model), "self_attn"):
        cache.cached_values_scaled(model)


def expert_on_wrong_rank(model: Any) -> None:
    slots = _slots(model)
    slots[[1, -1]] = slots[[-1, 1]]


def foreign_experts_not_masked(model: Any) -> None:
    if torch.distributed.get_rank() == 1:
        _slots(model).clamp_(min=0)


def expert_rank_silent(model: Any) -> None:
    def silent(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        getattr(result, "hidden_states", result).zero_()
        return result

    if torch.distributed.get_rank() == 1:
        around(_experts(model).quant_method, "apply", silent)


def replica_weight_scaled(model: Any) -> None:
    if _replica(model) == 1:
        block(model).self_attn.o_proj.weight.mul_(1.02)


def replica_decode_scaled(model: Any) -> None:
    if _replica(model) == 1:
        change_result(block(model).self_attn, lambda rows: rows * 1.1 if len(rows) == 1 else rows)


def replica_values_scaled(model: Any) -> None:
    if _replica(model) == 1:
        cache.cached_values_scaled(model)


def replica_gets_others_rows(model: Any) -> None:
    from vllm.distributed import get_dp_group

    def from_the_start(original: Any, rows: torch.Tensor, dim: int, sizes: list[int]) -> torch.Tensor:
        return group.all_reduce(rows.clone())[: sizes[group.rank_in_group]]

    around(group := get_dp_group(), "reduce_scatterv", from_the_start)


def _change_received(model: Any, change: Callable[[dict[str, torch.Tensor]], object]) -> None:
    """Call `change` on the tensors that a stage gets from the one before it. It edits them in place."""

    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        for received in filter(None, map(kwargs.get, ("intermediate_tensors", "pp_proxy_tensors"))):
            change(received.tensors)
        return original(*args, **kwargs)

    # SGLang passes these tensors only to a `forward` whose signature names them, so the inner model is wrapped there.
    around(model if is_vllm(model) else model.model, "forward", changed)


def _experts(model: Any) -> Any:
    return next(module for module in block(model).modules() if hasattr(module, "w2_weight"))


def _slots(model: Any) -> torch.Tensor:
    """Return the rank's table from each expert to its slot, or to -1."""
    if is_vllm(model):
        return _experts(model).expert_map
    (dispatcher := _experts(model).dispatcher).prebuild()
    return dispatcher.local_expert_mapping


def _replica(model: Any) -> int:
    if is_vllm(model):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().parallel_config.data_parallel_index
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().dp_rank
