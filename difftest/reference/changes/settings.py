"""Give a module of the reference the engine's value of a setting.

transformers has no interface for this. A setting that it keeps in an attribute is set there and then read back from the
running model, so that an attribute which the model does not use never counts. The others are applied by hooks, at the
place where the settings stage read them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from difftest.engines.hf import settings as reader
from difftest.observe.settings import EPSILON_ATTRIBUTES, TIME_STEP_ATTRIBUTES
from difftest.observe.wrapping import wrap
from difftest.reference.changes import rotary
from difftest.reference.changes.attempt import attempt
from difftest.trace import records
from difftest.trace.changes import Change
from difftest.trace.plan import Plan
from difftest.trace.settings import ACTIVATION_INPUTS, RotaryTable, Setting, Settings

_ACTIVATIONS: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = (
    functional.silu,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    functional.relu,
    lambda x: x.relu().square(),
    torch.tanh,
    torch.sigmoid,
)
_ATTRIBUTES = {
    Setting.SCALE: ("scaling", "scale"),
    Setting.SOFT_CAP: ("attn_logit_softcapping",),
    Setting.TOP_K: ("top_k",),
    Setting.RENORMALISED: ("norm_topk_prob",),
    Setting.ROUTED_SCALE: ("routed_scaling_factor",),
}
_NOT_READ_BACK = (Setting.WINDOW, Setting.PAIRS)
"""Settings whose hooks act after the place at which they are read."""


def feasible(model: Any, plan: Plan, changes: list[Change]) -> list[Change]:
    """Return the changes that take effect in `model`."""
    if not changes:
        return []
    applied = []
    with ExitStack() as stack:
        for change in changes:
            with attempt():
                apply(stack, model, plan, change)
                applied.append(change)
        now = records.build(Settings, reader.read(model, {point.name: point.name for point in plan.points}, plan))
    return [change for change in applied if _took_effect(change, now)]


def _took_effect(change: Change, now: Settings) -> bool:
    held = now.values.get(change.target, {}).get(change.setting, {})
    if change.holder not in held:  # the reference lists a time step limit only if it has one
        return change.setting == Setting.TIME_STEP and change.value is None
    value = held[change.holder]
    if change.setting == Setting.ROTARY:
        return rotary.agree(now.tables[value], records.build(RotaryTable, change.value))
    if change.setting == Setting.ACTIVATION:
        return math.dist(value, change.value) < 1e-4
    if isinstance(value, float) and change.value is not None:
        return math.isclose(value, change.value, rel_tol=1e-4)
    return change.setting in _NOT_READ_BACK or bool(value == change.value)


def apply(stack: ExitStack, model: Any, plan: Plan, change: Change) -> None:
    """Try to make the change, until `stack` closes. `feasible` tells whether that works."""
    setting, value = Setting(change.setting), change.value
    if setting is Setting.FINAL_SOFT_CAP:
        _set(stack, [model.config.get_text_config()], ("final_logit_softcapping", "logits_soft_cap"), value)
        return
    module = model.get_submodule(change.target)
    inner = [*module.modules()]
    if setting in _ATTRIBUTES:
        _set(stack, inner, _ATTRIBUTES[setting], value)
    elif setting is Setting.EPSILON:
        _set(stack, [module.get_submodule(change.holder)], EPSILON_ATTRIBUTES, value)
    elif setting is Setting.GROUPS:
        _set(stack, inner, ("topk_group",), value[0] if value else 1)
        _set(stack, inner, ("num_group", "n_group"), value[1] if value else 1)
    elif setting is Setting.TIME_STEP and value is None:
        _set(stack, inner, TIME_STEP_ATTRIBUTES, (0.0, math.inf))
    elif setting is Setting.ACTIVATION:
        _activation(stack, module, change.holder, value)
    elif setting is Setting.SCORING:
        for router in (router for router in inner if hasattr(router, "top_k")):
            stack.callback(wrap(router, "forward", _Scoring(value).around))
    elif setting is Setting.WINDOW:
        _window(stack, inner, value)
    elif setting is Setting.ROTARY:
        rotary.replace_table(stack, model, module, records.build(RotaryTable, value))
    elif setting is Setting.PAIRS:
        known = records.build(Settings, plan.settings)
        table = known.tables[known.values[change.target][Setting.ROTARY][""]]
        rotary.replace_pairs(stack, module, 2 * len(table.cos[0]), value)


def _set(stack: ExitStack, owners: list[Any], attributes: tuple[str, ...], value: Any) -> None:
    for owner in owners:
        for attribute in (attribute for attribute in attributes if attribute in vars(owner)):
            stack.callback(vars(owner).__setitem__, attribute, vars(owner)[attribute])
            vars(owner)[attribute] = value


def _activation(stack: ExitStack, module: Any, holder: str, curve: list[float]) -> None:
    inputs = torch.tensor(ACTIVATION_INPUTS)
    function = min(_ACTIVATIONS, key=lambda function: math.dist(function(inputs).tolist(), curve))
    path, _, attribute = holder.rpartition(".")
    owner = module.get_submodule(path)
    if isinstance(held := getattr(owner, attribute), torch.nn.Module):
        stack.callback(wrap(held, "forward", lambda original, x: function(x)))
    else:
        _set(stack, [owner], (attribute,), function)


class _Scoring(TorchFunctionMode):
    """A torch function mode that computes `function`, "softmax" or "sigmoid", in place of the other."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self._function = function

    def around(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return original(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("softmax", "sigmoid"):
            return result
        logits = args[0].to(result.dtype)
        return logits.softmax(-1) if self._function == "softmax" else logits.sigmoid()


def _window(stack: ExitStack, modules: list[Any], window: int | None) -> None:
    """Replace the mask that `modules` pass to transformers' attention interface."""
    from transformers.modeling_utils import AttentionInterface

    def attend(function: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if any(module is own for own in modules):
            mask = _mask(args[0] if args else kwargs.pop("attention_mask", None), query, key, window)
            args, kwargs = (mask, *args[1:]), kwargs | {"sliding_window": window}
        return function(module, query, key, value, *args, **kwargs)

    def look_up(original: Any, *args: Any, **kwargs: Any) -> Any:
        function = original(*args, **kwargs)
        return update_wrapper(partial(attend, function), function)

    stack.callback(wrap(AttentionInterface, "get_interface", look_up))


def _mask(old: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, window: int | None) -> torch.Tensor:
    """Return a causal mask with `window`, in the form of `old`. Queries and keys are [batch, heads, tokens, width]."""
    rows, columns = query.shape[2], key.shape[2]
    causal = torch.ones(1, 1, rows, columns, dtype=torch.bool, device=query.device).tril(columns - rows)
    visible = causal if window is None else causal.triu(columns - rows - window + 1)
    if old is not None:  # the tokens of an image may also see those after them
        visible = visible | (~causal & (old if old.dtype == torch.bool else old == 0)[..., :columns])
    if old is None or old.dtype == torch.bool:
        return visible
    return torch.zeros_like(visible, dtype=old.dtype).masked_fill(~visible, torch.finfo(old.dtype).min)
