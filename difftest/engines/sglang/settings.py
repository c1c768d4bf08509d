"""Read the settings of SGLang's built modules. There is no public API for them, so this reads layer attributes."""

from __future__ import annotations

from typing import Any

from difftest.observe.settings import put_fused_activation, read_engine
from difftest.trace.plan import Plan
from difftest.trace.settings import Setting, Settings, groups


def read(model: Any, modules: dict[str, str], plan: Plan) -> dict[str, Any]:
    return read_engine(model, modules, plan, _attention, _routing, _head)


def _attention(settings: Settings, point: str, module: Any) -> None:
    from sglang.srt.layers.radix_attention import RadixAttention

    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, RadixAttention)}
    for name, layer in layers.items():
        reach = layer.sliding_window_size  # the number of keys before the current token
        settings.put(point, Setting.WINDOW, reach + 1 if reach is not None and reach >= 0 else None, name)
        settings.put(point, Setting.SCALE, float(layer.scaling), name)
        settings.put(point, Setting.SOFT_CAP, layer.logit_cap or None, name)
    if layers:
        # Latent attention has an absorbed layer and an expanded one, which has the shapes that transformers uses.
        expanded = max(reversed(layers.values()), key=lambda layer: layer.tp_k_head_num)
        is_absorbed = len(layers) == 1 and expanded.v_head_dim == getattr(module, "kv_lora_rank", None)
        settings.put(point, Setting.HEADS, [expanded.tp_q_head_num, None if is_absorbed else expanded.tp_k_head_num])
        if not is_absorbed:
            settings.put(point, Setting.HEAD_SIZE, expanded.qk_head_dim)


def _routing(settings: Settings, point: str, module: Any) -> None:
    for name, inner in module.named_modules():
        if (router := getattr(inner, "topk_config", None)) is not None:
            _router(settings, point, router, getattr(module, "routed_scaling_factor", None))
        experts = getattr(inner, "moe_runner_config", None)
        if experts is not None and experts.gemm1_alpha is None:  # with an alpha, "silu" names another function
            put_fused_activation(settings, point, experts.activation, name)


def _router(settings: Settings, point: str, router: Any, outer_scale: float | None) -> None:
    settings.put(point, Setting.TOP_K, router.top_k - getattr(router, "num_shared_topk_slots", 0))
    if router.custom_routing_function is not None:
        return
    grouped = router.use_grouped_topk
    biased = grouped and router.correction_bias is not None  # that kernel ignores scoring_func
    settings.put(point, Setting.SCORING, "sigmoid" if biased else router.scoring_func)
    settings.put(point, Setting.RENORMALISED, bool(router.renormalize))
    settings.put(point, Setting.ROUTED_SCALE, float(outer_scale or router.routed_scaling_factor or 1.0))
    settings.put(point, Setting.GROUPS, groups(router.topk_group, router.num_expert_group) if grouped else None)


def _head(settings: Settings, point: str, model: Any) -> None:
    from sglang.srt.layers.logits_processor import LogitsProcessor

    for processor in [module for module in model.modules() if isinstance(module, LogitsProcessor)][:1]:
        settings.put(point, Setting.FINAL_SOFT_CAP, processor.final_logit_softcapping or None)
