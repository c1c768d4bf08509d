"""Substitutes for the compiled operators that some model files call directly, and not through one of vLLM's layers."""

import sys
from importlib import import_module
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.registry import ModelRegistry
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

from difftest.cpu.patching import Overlay, accept_cpu_tensors
from difftest.observe.wrapping import wrap

_QWEN4 = "vllm.models.qwen4_exp.nvidia"
BLOCK_CHOICE = "the sparse indexer's top-k"


def install() -> None:
    _custom_ops.reshape_and_cache_flash = triton_reshape_and_cache_flash
    wrap(type(ModelRegistry), "resolve_model_cls", _with_model_files)


def _with_model_files(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Patch the files that came with the model's class."""
    resolved = original(*args, **kwargs)
    if mrope := sys.modules.get("vllm.models.hy_v4.common.mrope"):
        operators = Overlay(torch.ops, _C=Overlay(torch.ops._C, rotary_embedding=_rotate_in_place))
        vars(mrope)["torch"] = Overlay(torch, ops=operators)
    if f"{_QWEN4}.qsa" in sys.modules:
        stores, indexer = (import_module(f"{_QWEN4}.ops.{name}") for name in ("qsa", "qsa_indexer"))
        accept_cpu_tensors(stores.qsa_store_cache_rows)
        accept_cpu_tensors(stores.qsa_compress_groups_with_ratio)
        vars(indexer)["_topk"] = _best_blocks
    return resolved


def _rotate_in_place(positions: Any, query: Any, key: Any, head: int, table: torch.Tensor, halves: bool) -> None:
    rotated = RotaryEmbedding.forward_static(positions, query, key, head, table.shape[-1], table, halves)
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def _best_blocks(logits: Any, visible: Any, tokens: int, ratio: int, out: Any, *more: Any, **named: Any) -> None:
    """Write the indices of each row's best visible blocks into `out`, followed by -1."""
    hidden = torch.arange(logits.shape[1]) >= visible.reshape(-1, 1)
    best = logits.masked_fill(hidden, -torch.inf).topk(min(tokens // ratio, logits.shape[1])).indices
    out.fill_(-1)
    out[:, : best.shape[1]] = best.masked_fill(hidden.gather(1, best), -1)
