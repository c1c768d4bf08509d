"""Faults in a live weight update. A patch runs after the first load, so a cold start has none of them."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.detection.planted.parts import LAYER, around, block, is_vllm, through_fp8

_FIRST_LOST = 32


def update_skips_tensor(model: Any) -> None:
    _without(model, "mlp.down_proj.weight")


def update_skips_fused_part(model: Any) -> None:
    _without(model, "self_attn.k_proj.weight")


def update_skips_norm(model: Any) -> None:
    _without(model, "input_layernorm.weight")


def update_through_fp8(model: Any) -> None:
    def load(original: Any, weights: Any) -> Any:
        wrong = f"layers.{LAYER}.mlp.down_proj.weight"
        return original((name, through_fp8(tensor) if name.endswith(wrong) else tensor) for name, tensor in weights)

    around(model, "load_weights", load)


def absorbed_matrices_stale(model: Any) -> None:
    attention = block(model).self_attn
    if is_vllm(model):
        layer = next(module for module in attention.modules() if type(module).__name__ == "MLAAttention")
        derived: dict[str, torch.Tensor] = {}

        def process(original: Any, *args: Any) -> None:
            original(*args)
            for name in ("W_UK_T", "W_UV"):  # copied, since they are otherwise views that follow the weight
                getattr(layer, name).data = derived.setdefault(name, getattr(layer, name).data.clone())

        around(layer, "process_weights_after_loading", process)
        return

    def load(original: Any, weights: Any) -> None:
        kept = attention.w_kc.clone(), attention.w_vc.clone()
        original(weights)
        attention.w_kc, attention.w_vc = kept

    around(model, "load_weights", load)


def prefix_cache_survives(model: Any) -> None:
    if is_vllm(model):
        from vllm.v1.core.block_pool import BlockPool

        BlockPool.reset_prefix_cache = lambda pool: True
        return
    from sglang.srt.managers.scheduler import Scheduler

    Scheduler.flush_cache = lambda scheduler, *args, **kwargs: True


def rotary_table_lost_in_sleep(model: Any) -> None:
    """Only the later positions are lost, which a short prompt does not read."""

    def woken(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with torch.inference_mode():
            block(model).self_attn.rotary_emb.cos_sin_cache[_FIRST_LOST:].zero_()

    if is_vllm(model):
        from vllm.v1.worker.gpu_worker import Worker

        around(Worker, "wake_up", woken)
        return
    from sglang.srt.managers.scheduler_components import weight_updater

    around(weight_updater, "_import_static_state", woken)


def _without(model: Any, part: str) -> None:
    skipped = f"layers.{LAYER}.{part}"
    around(model, "load_weights", lambda load, weights: load(item for item in weights if not item[0].endswith(skipped)))
