"""Read the settings of transformers' built modules. Many are in no attribute, so a short forward pass is traced."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.engines.hf.settings.attention import AttentionWatch
from difftest.engines.hf.settings.rotary import RotaryWatch
from difftest.engines.hf.settings.routing import RouterSearch
from difftest.observe.settings import COMMON_READERS, HUGE_LOGITS, norms, parts, reading, soft_cap_of
from difftest.trace.plan import Plan
from difftest.trace.settings import Setting, Settings

_TOKENS = [3, 4, 5]


def read(model: Any, modules: dict[str, str], plan: Plan) -> dict[str, Any]:
    """Return the model's `Settings` as a dict. `modules` maps each point to the name of its module."""
    settings = Settings()
    with reading(settings, "", "the settings"), torch.no_grad():
        found = dict(parts(model, modules, plan))
        for point, module in found.items():
            for what, reader in COMMON_READERS.items():
                with reading(settings, point, f"its {what}"):
                    reader(settings, point, module)
        towers = {point.name for point in plan.points if point.tower}
        if towers:
            which = "the vision tower" if "audio" not in plan.modalities else "an audio encoder or another tower"
            settings.unread[""] = [f"Of {which}, only the epsilons and activations are read."]
        if text := {point: module for point, module in found.items() if point not in towers}:
            _trace_forward_pass(settings, model, text, plan)
    return dataclasses.asdict(settings)


def _trace_forward_pass(settings: Settings, model: Any, text: dict[str, Any], plan: Plan) -> None:
    attention, rotary = AttentionWatch(text, plan.max_positions), RotaryWatch(model, text, plan.max_positions)
    routers = RouterSearch(text)
    with ExitStack() as stack:
        for watch in (attention, rotary, routers):
            with reading(settings, "", watch.subject):
                watch.install(stack)
        for point, module in text.items():
            for _, norm, _ in norms(module):
                stack.enter_context(norm.register_forward_pre_hook(partial(_note_norm_input, settings, point)))
        if (head := model.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_hook(partial(_saturate, settings, plan.head)))
        logits = encoding.logits(model, _TOKENS, {})
    if plan.head in settings.magnitudes:
        settings.put(plan.head, Setting.FINAL_SOFT_CAP, soft_cap_of(logits[0, :2, 0]))
    writers = {kinds.get("key") for kinds in plan.cache_points.values()}
    for point in text:
        for watch in (attention, rotary, routers):
            with reading(settings, point, watch.subject):
                watch.report(settings, point)
        if point in writers and not settings.has(point, Setting.HEADS):
            reason = "transformers computes this attention in model-specific code, so its window and scale are unknown."
            settings.unread.setdefault(point, []).append(reason)


def _note_norm_input(settings: Settings, point: str, norm: Any, args: tuple[Any, ...]) -> None:
    if args and torch.is_tensor(args[0]):
        known = settings.magnitudes.setdefault(point, {})
        known[Setting.EPSILON] = max(_rms(args[0]), known.get(Setting.EPSILON, 0.0))


def _saturate(settings: Settings, point: str, head: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    """Replace the first logit of two positions with `HUGE_LOGITS`."""
    settings.magnitudes[point] = {Setting.FINAL_SOFT_CAP: _rms(output)}
    output = output.to(torch.float32, copy=True)
    output[..., 0, 0], output[..., 1, 0] = HUGE_LOGITS
    return output


def _rms(tensor: torch.Tensor) -> float:
    return tensor.float().square().mean().sqrt().item()
