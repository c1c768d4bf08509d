"""Faults that make a parameter differ from the checkpoint's tensor."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.detection.planted.parts import block, through_fp8


def down_proj_scaled(model: Any) -> None:
    block(model).mlp.down_proj.weight.mul_(1.02)


def down_proj_fp8(model: Any) -> None:
    weight = block(model).mlp.down_proj.weight
    weight.copy_(through_fp8(weight))


def gate_and_up_swapped(model: Any) -> None:
    _swap_halves(block(model).mlp.gate_up_proj.weight)


def key_and_value_swapped(model: Any) -> None:
    attention = block(model).self_attn
    _swap_halves(attention.qkv_proj.weight[attention.q_size :])


def norm_left_at_one(model: Any) -> None:
    block(model).input_layernorm.weight.fill_(1)


def unused_embedding_zeroed(model: Any) -> None:
    model.model.embed_tokens.weight[model.config.vocab_size - 1] = 0


def expert_weight_scaled(model: Any) -> None:
    next(weight for name, weight in block(model).named_parameters() if name.endswith("w2_weight"))[1].mul_(1.25)


def _swap_halves(weight: torch.Tensor) -> None:
    weight.copy_(weight.roll(len(weight) // 2, 0))
