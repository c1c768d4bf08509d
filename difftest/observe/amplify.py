"""Multiply the input of each attention and MLP, to reach limits such as a clamp that ordinary inputs stay below."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from difftest.observe.calls import activations_in
from difftest.observe.wrapping import wrap
from difftest.trace.capture import Aligned
from difftest.trace.changes import AMPLIFICATION
from difftest.trace.plan import Plan


def install(probe: Any, plan: Plan, aligned: Aligned) -> Callable[[], None]:
    """Amplify an engine's modules for one job. This is a `Job.extension`, so the capture holds the larger inputs."""
    names = (aligned.modules[point] for point in text_parts(plan) if point in aligned.modules)
    return amplified(map(probe.model.get_submodule, names)).close


def text_parts(plan: Plan) -> list[str]:
    return [point.name for point in plan.points if point.kind == "part" and point.block and not point.tower]


def amplified(modules: Iterable[torch.nn.Module]) -> ExitStack:
    """Amplify the input of those `modules` that are more than a norm, until the returned stack closes."""
    stack = ExitStack()
    for module in modules:
        if any(parameter.ndim > 1 for parameter in module.parameters()):
            stack.callback(wrap(module, "_call_impl", _call))
    return stack


def _call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hidden = activations_in(args, kwargs)[:1]

    def changed(value: Any) -> Any:
        return value * AMPLIFICATION if hidden and value is hidden[0] else value

    return original(*map(changed, args), **{name: changed(value) for name, value in kwargs.items()})
