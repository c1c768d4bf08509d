"""Faults in a module's computation, with correct weights and settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.detection.planted.batch import Batch, Path, Request, in_rows
from benchmarks.detection.planted.parts import (
    around,
    block,
    change_input,
    change_result,
    change_routing,
    is_vllm,
    kernel,
    router,
    through_fp8,
)

POSITION = 40


def down_proj_kernel_scaled(model: Any) -> None:
    change_result(block(model).mlp.down_proj, lambda result: result * 1.02)


def down_proj_input_fp8(model: Any) -> None:
    change_input(block(model).mlp.down_proj, through_fp8)


def norm_kernel_epsilon(model: Any) -> None:
    norm = block(model).input_layernorm

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        stated, norm.variance_epsilon = norm.variance_epsilon, 1e-6
        result = original(*args, **kwargs)
        norm.variance_epsilon = stated
        return result

    around(norm, "forward", forward)


def head_zeroed(model: Any) -> None:
    width = block(model).self_attn.head_dim
    change_result(kernel(model), lambda heads: torch.cat([heads[:, :width] * 0, heads[:, width:]], 1))


def branch_scaled(model: Any) -> None:
    # Both engines fuse the add into the next norm, whose first argument is the branch.
    change_input(block(model).post_attention_layernorm, lambda branch: branch * 1.05)


def embeddings_scaled(model: Any) -> None:
    change_result(model.model.embed_tokens, lambda result: result * 1.05)


def final_norm_scaled(model: Any) -> None:
    change_result(model.model.norm, lambda result: result * 1.02)


def one_token_scaled(model: Any) -> None:
    batch = Batch(model)
    change_result(block(model).mlp, in_rows(lambda: batch.rows_at(POSITION), lambda rows: rows * 1.1))


def one_token_nan(model: Any) -> None:
    batch = Batch(model)
    change_result(kernel(model), in_rows(lambda: batch.rows_at(POSITION), lambda rows: rows * torch.nan))


def decode_attention_scale(model: Any) -> None:
    batch = Batch(model)
    change_input(kernel(model), in_rows(lambda: batch.rows_on("decode"), lambda queries: queries * 1.1))


def decode_position(model: Any) -> None:
    _shift_positions(model, "decode", lambda request: 1)


def decode_raises(model: Any) -> None:
    batch = Batch(model)
    change_input(block(model).mlp.down_proj, lambda given: given[:, 1:] if batch.on("decode") else given)


def chunk_positions(model: Any) -> None:
    _shift_positions(model, "chunk", lambda request: -request.start)


def chunk_first_row(model: Any) -> None:
    batch = Batch(model)

    def copied(result: torch.Tensor) -> torch.Tensor:
        for request in batch.on("chunk"):
            result[request.rows.start] = result[request.rows.start + 1]
        return result

    change_result(kernel(model), copied)


def prefix_positions(model: Any) -> None:
    _shift_positions(model, "prefix", lambda request: -1)


def prefix_output_scaled(model: Any) -> None:
    batch = Batch(model)
    change_result(kernel(model), in_rows(lambda: batch.rows_on("prefix"), lambda rows: rows * 1.05))


def batch_leak(model: Any) -> None:
    batch = Batch(model)

    def leaked(result: torch.Tensor) -> torch.Tensor:
        for request in batch.requests[1:]:
            result[request.rows.start].lerp_(result[request.rows.start - 1], 0.1)
        return result

    change_result(kernel(model), leaked)


def lone_token_zeroed(model: Any) -> None:
    batch = Batch(model)
    change_result(kernel(model), in_rows(lambda: batch.rows_on("lone"), torch.zeros_like))


def expert_result_scaled(model: Any) -> None:
    change_routing(model, lambda weights, ids: weights.mul_(torch.where(ids == 1, 1.25, 1.0)))


def experts_swapped(model: Any) -> None:
    change_routing(model, lambda weights, ids: ids.copy_(torch.where(ids < 2, 1 - ids, ids)))


def one_token_misrouted(model: Any) -> None:
    batch = Batch(model)

    def dropped(weights: torch.Tensor, ids: torch.Tensor) -> None:
        for row in batch.rows_at(POSITION):
            weights[row, weights[row].argmin()] = 0

    change_routing(model, dropped)


def routed_scale_twice(model: Any) -> None:
    change_routing(model, lambda weights, ids: weights.mul_(model.config.routed_scaling_factor))


def correction_bias_ignored(model: Any) -> None:
    name = "e_score_correction_bias" if is_vllm(model) else "correction_bias"
    zeros = torch.zeros_like(getattr(router(model), name))
    setattr(router(model), name, torch.nn.Parameter(zeros, requires_grad=False))


def shared_expert_dropped(model: Any) -> None:
    change_result(block(model).mlp.shared_experts, torch.zeros_like)


def _shift_positions(model: Any, path: Path, shift: Callable[[Request], int]) -> None:
    batch = Batch(model)

    def forward(original: Any, *, positions: torch.Tensor, **kwargs: Any) -> Any:
        positions = positions.clone()
        for request in batch.on(path):
            positions[request.rows] += shift(request)
        return original(positions=positions, **kwargs)

    around(block(model).self_attn, "forward", forward)
