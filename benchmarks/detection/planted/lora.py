"""Faults in serving LoRA adapters. A patch runs before an engine builds its LoRA layers, so these change classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.detection.planted.batch import Batch
from benchmarks.detection.planted.parts import around, block, is_vllm


def adapter_of_neighbour(model: Any) -> None:
    if is_vllm(model):
        from vllm.v1.worker.gpu.lora_utils import LoraState

        def shifted(original: Any, state: Any, requests: Any, slots: Any, *args: Any) -> Any:
            return original(state, requests, slots[[*range(1, len(slots)), 0]], *args)

        around(LoraState, "make_lora_inputs", shifted)
        return
    from sglang.srt.lora.lora_manager import LoRAManager

    def rotated(original: Any, manager: Any, batch: Any) -> None:
        own, batch.lora_ids = batch.lora_ids, batch.lora_ids[1:] + batch.lora_ids[:1]
        original(manager, batch)
        batch.lora_ids = own

    around(LoRAManager, "prepare_lora_batch", rotated)


def adapters_share_cache(model: Any) -> None:
    if is_vllm(model):
        from vllm.v1.core import kv_cache_utils

        kv_cache_utils._gen_lora_extra_hash_keys = lambda request: []
        return
    from sglang.srt.managers.req import Req

    def built(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        if request.lora_id:
            request.extra_key = request.extra_key.removesuffix(request.lora_id) or None

    around(Req, "__init__", built)


def adapter_lost_in_decode(model: Any) -> None:
    batch, mlp = Batch(model), block(model).mlp

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        adapted = mlp.down_proj
        if batch.requests and len(batch.on("decode")) == len(batch.requests):
            mlp.down_proj = adapted.base_layer
        try:
            return original(*args, **kwargs)
        finally:
            mlp.down_proj = adapted

    around(mlp, "forward", forward)


def adapter_scaled(model: Any) -> None:
    _after_loading(model, lambda index: _b_of(block(model).mlp.down_proj, index)[0].mul_(1.05))


def adapter_tensor_dropped(model: Any) -> None:
    _after_loading(model, lambda index: _b_of(block(model).self_attn.qkv_proj, index)[2].zero_())


def adapter_parts_swapped(model: Any) -> None:
    def swap(index: int) -> None:
        gate, up = _b_of(block(model).mlp.gate_up_proj, index)
        kept = gate.clone()
        gate.copy_(up)
        up.copy_(kept)

    _after_loading(model, swap)


def _b_of(layer: Any, index: int) -> list[torch.Tensor]:
    """Return views of B in one slot, for each part of a fused layer."""
    if hasattr(layer, "lora_b_stacked"):
        return [stacked[index] for stacked in layer.lora_b_stacked]
    buffer = next(value for name, value in vars(layer).items() if name.startswith("B_buffer"))
    return [*buffer[index].tensor_split(layer.lora_offsets[1:-1])]


def _after_loading(model: Any, change: Callable[[int], object]) -> None:
    """Call `change(slot)` whenever the engine has copied an adapter into a slot."""
    if is_vllm(model):
        from vllm.lora.model_manager import LoRAModelManager

        def activated(original: Any, manager: Any, number: int) -> bool:
            if loaded := original(manager, number):
                change(manager.lora_index_to_id.index(number))
            return bool(loaded)

        around(LoRAModelManager, "activate_adapter", activated)
        return
    from sglang.srt.lora.mem_pool import LoRAMemoryPool

    def copied(original: Any, pool: Any, uid: str | None, index: int, *args: Any) -> None:
        original(pool, uid, index, *args)
        if uid is not None:
            change(index)

    around(LoRAMemoryPool, "load_lora_weight_to_buffer", copied)
