"""Faults that give a module a wrong setting."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.detection.planted.parts import block, is_vllm, kernel, router


class _GeluAndMultiply(torch.nn.Module):
    def forward(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.gelu(gate) * up


def attention_scale(model: Any) -> None:
    if is_vllm(model):
        kernel(model).impl.scale *= 1.1
    else:
        kernel(model).scaling *= 1.1


def gelu_for_silu(model: Any) -> None:
    block(model).mlp.act_fn = _GeluAndMultiply()


def norm_epsilon(model: Any) -> None:
    block(model).input_layernorm.variance_epsilon = 1e-6


def rotary_base(model: Any) -> None:
    _fill_table(_rotary(model), _rotary(model)._compute_inv_freq(10_000.0))


def rotary_table_rounded(model: Any) -> None:
    table = _rotary(model).cos_sin_cache
    table.copy_(table.bfloat16())


def frequencies_rounded(model: Any) -> None:
    rotary = _rotary(model)
    _fill_table(rotary, rotary._compute_inv_freq(rotary.base).bfloat16().float())


def rotary_pairs(model: Any) -> None:
    for module in _rotary(model).modules():
        module.is_neox_style = False


def stray_window(model: Any) -> None:
    if is_vllm(model):
        kernel(model).impl.sliding_window = (31, 0)
    else:
        kernel(model).sliding_window_size = 31


def stray_soft_cap(model: Any) -> None:
    if is_vllm(model):
        kernel(model).impl.logits_soft_cap = 50.0
    else:
        kernel(model).logit_cap = 50.0


def not_renormalised(model: Any) -> None:
    router(model).renormalize = False


def stray_logit_cap(model: Any) -> None:
    setattr(model.logits_processor, "soft_cap" if is_vllm(model) else "final_logit_softcapping", 30.0)


def _rotary(model: Any) -> Any:
    return block(model).self_attn.rotary_emb


def _fill_table(rotary: Any, frequencies: torch.Tensor) -> None:
    table = rotary.cos_sin_cache
    angles = torch.outer(torch.arange(len(table), dtype=torch.float32, device=frequencies.device), frequencies)
    table.copy_(torch.cat([angles.cos(), angles.sin()], -1))
