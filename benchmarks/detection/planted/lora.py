"""Faults in serving LoRA adapters. A patch runs before an engine builds its LoRA layers, so these change classes."""

from __future__ import annotations

import copy
import dataclasses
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


def adapter_of_last_step(model: Any) -> None:
    """The mapping from rows to adapters is made anew only when a step's size changes."""
    from vllm.v1.worker.gpu.lora_utils import LoraState

    last: list[Any] = []

    def kept(original: Any, *args: Any) -> Any:
        new = original(*args)
        if not (last and last[2] and [*map(len, last[:2])] == [*map(len, new[:2])]):
            last[:] = new
        return tuple(last)

    around(LoraState, "make_lora_inputs", kept)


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


def adapter_finds_base_cache(model: Any) -> None:
    """Look an adapter's prompt up as the base model's if it has no entry of its own. Entries are stored rightly."""
    if is_vllm(model):
        from vllm.v1.core.kv_cache_manager import KVCacheManager

        def computed(original: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            if (found := original(manager, request, *args, **kwargs))[1] or not request.lora_request:
                return found
            base = copy.copy(request)
            base.lora_request, base.block_hashes = None, []
            base.update_block_hashes()
            return original(manager, base, *args, **kwargs)

        around(KVCacheManager, "get_computed_blocks", computed)
        return
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    def matched(original: Any, cache: Any, params: Any) -> Any:
        found, request = original(cache, params), params.req
        if found.device_prefix_len or request is None or not request.lora_id:
            return found
        base = copy.copy(params.key)
        base.extra_key = base.extra_key.removesuffix(request.lora_id) or None
        return original(cache, dataclasses.replace(params, key=base))

    around(UnifiedRadixCache, "match_prefix", matched)


def adapter_lost_in_decode(model: Any) -> None:
    batch = Batch(model)
    _without_adapter(model, lambda: bool(batch.requests) and len(batch.on("decode")) == len(batch.requests))


def adapter_lost_on_one_rank(model: Any) -> None:
    _without_adapter(model, lambda: torch.distributed.get_rank() == 1)


def adapter_lost_in_head(model: Any) -> None:
    def halved(original: Any, owner: Any, logits: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        base = logits.clone()
        result = original(owner, logits, *args, **kwargs)
        adapted = logits if result is None else result
        return adapted.lerp_(base, 0.5) if len(logits) == 1 else result

    if is_vllm(model):
        from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

        around(PunicaWrapperCPU, "add_lora_logits", halved)
        return
    from sglang.srt.lora.layers import ParallelLMHeadWithLoRA

    around(ParallelLMHeadWithLoRA, "apply_lora", halved)


def adapter_reloaded_wrongly(model: Any) -> None:
    used: set[int] = set()

    def change(index: int) -> None:
        _b_of(block(model).mlp.down_proj, index)[0].mul_(1.25 if index in used else 1)
        used.add(index)

    _after_loading(model, change)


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


def _without_adapter(model: Any, when: Callable[[], bool]) -> None:
    """Give down_proj's LoRA kernels zeros for B in each step in which `when` holds. The slots stay right."""
    mlp = block(model).mlp

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        held = _b_of(mlp.down_proj, slice(None)) if when() else []
        kept = [b.clone() for b in held]
        for b in held:
            b.zero_()
        result = original(*args, **kwargs)
        for b, values in zip(held, kept, strict=True):
            b.copy_(values)
        return result

    around(mlp, "forward", forward)


def _b_of(layer: Any, index: int | slice) -> list[torch.Tensor]:
    """Return views of B in one slot, for each part of a fused layer."""
    if hasattr(layer, "lora_b_stacked"):
        return [stacked[index] for stacked in layer.lora_b_stacked]
    buffer = next(value for name, value in vars(layer).items() if name.startswith("B_buffer"))
    return [*buffer[index].tensor_split(layer.lora_offsets[1:-1], dim=-2)]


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
