"""Read the settings of vLLM's built modules. There is no public API for them, so this reads layer attributes."""

from __future__ import annotations

from typing import Any

import torch

from difftest.observe.settings import HUGE_LOGITS, put_fused_activation, read_engine, soft_cap_of
from difftest.observe.wrapping import wrapped
from difftest.trace.plan import Plan
from difftest.trace.settings import Setting, Settings, groups


def read(model: Any, modules: dict[str, str], plan: Plan) -> dict[str, Any]:
    return read_engine(model, modules, plan, _attention, _routing, _head)


def _attention(settings: Settings, point: str, module: Any) -> None:
    # The transformers backend stores its attention layer as a plain attribute, not as a submodule.
    for layer in (*module.modules(), *vars(module).values()):
        if not (hasattr(layer, "impl") and hasattr(layer, "num_heads")):
            continue
        latent, kernel = hasattr(layer, "kv_lora_rank"), layer.impl
        settings.put(point, Setting.HEADS, [layer.num_heads, None if latent else layer.num_kv_heads])
        settings.put(point, Setting.HEAD_SIZE, layer.qk_head_dim if latent else layer.head_size)
        settings.put(point, Setting.SCALE, float(kernel.scale))
        if latent or hasattr(kernel, "logits_soft_cap"):
            settings.put(point, Setting.SOFT_CAP, getattr(kernel, "logits_soft_cap", None) or None)
        # The layer's window decides what the cache keeps. The kernel's, stored as (W - 1, 0), decides the mask.
        settings.put(point, Setting.WINDOW, layer.sliding_window)
        if isinstance(reach := getattr(kernel, "sliding_window", None), tuple):
            settings.put(point, Setting.WINDOW, reach[0] + 1 if reach[0] >= 0 else None, "impl")
        return


def _routing(settings: Settings, point: str, module: Any) -> None:
    for name, runner in module.named_modules():
        router: Any = getattr(runner, "router", None)
        if not hasattr(router, "select_experts"):
            continue
        settings.put(point, Setting.TOP_K, router.top_k)
        put_fused_activation(settings, point, runner.routed_experts.activation.value, name)
        if hasattr(router, "scoring_func"):  # a custom routing function has no settings to read
            kept, count = getattr(router, "topk_group", None), getattr(router, "num_expert_group", None)
            scale = getattr(router, "routed_scaling_factor", 1.0) * runner.routed_scaling_factor
            settings.put(point, Setting.SCORING, router.scoring_func)
            settings.put(point, Setting.RENORMALISED, bool(router.renormalize))
            settings.put(point, Setting.ROUTED_SCALE, float(scale))
            settings.put(point, Setting.GROUPS, groups(kept, count))


def _head(settings: Settings, point: str, model: Any) -> None:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    for processor in [module for module in model.modules() if isinstance(module, LogitsProcessor)][:1]:
        cap = processor.soft_cap * processor.scale if processor.soft_cap else None  # applied before the scale
        if cap is None and any("cap" in name for name in _names_used(model)):
            cap = _own_cap(model, processor)
        settings.put(point, Setting.FINAL_SOFT_CAP, cap)


def _own_cap(model: Any, processor: Any) -> float | None:
    """Measure a cap that the model applies after its processor."""
    weight = next(module for name, module in model.named_modules() if name.endswith("lm_head")).weight
    huge = torch.tensor(HUGE_LOGITS, device=weight.device)[:, None].repeat(1, processor.vocab_size)
    with wrapped(processor, "forward", lambda original, *args, **kwargs: huge):
        return soft_cap_of(type(model).compute_logits(model, weight.new_zeros(2, weight.shape[1]))[:, 0])


def _names_used(model: Any) -> list[str]:
    """Return the attributes and globals that the `compute_logits` of the model and its submodules refer to."""
    methods: list[Any] = [getattr(type(module), "compute_logits", None) for module in model.modules()]
    return [name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names]
