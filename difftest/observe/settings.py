"""Read settings from built modules, with the readers that work for transformers and for every engine."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from difftest.errors import stop_if_exhausted
from difftest.observe.calls import returned_values
from difftest.observe.settings_rotary import EngineTables
from difftest.observe.structure import has_parameters
from difftest.trace import records
from difftest.trace.plan import Plan
from difftest.trace.settings import ACTIVATION_INPUTS, Setting, Settings

PartReader = Callable[[Settings, str, nn.Module], None]
"""A function that adds the settings of one point's module to a `Settings`."""

EPSILON_ATTRIBUTES = ("variance_epsilon", "eps", "epsilon", "norm_eps", "layer_norm_eps")
_ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn", "activation_func")
TIME_STEP_ATTRIBUTES = ("time_step_limit", "dt_limit")
HUGE_LOGITS = (1e9, 2e9)
_LINEAR = 1.02 / 64
"""A norm whose outputs are in this ratio or less, as its inputs are, does not normalise, and has no epsilon."""
_FUSED_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


@contextmanager
def reading(settings: Settings, point: str, what: str) -> Iterator[None]:
    """Record an exception in the block as an unread setting. Model code can raise anything, and it is no finding."""
    try:
        yield
    except Exception as error:
        stop_if_exhausted(error)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        settings.unread.setdefault(point, []).append(f"difftest could not read {what} ({cause}).")


def soft_cap_of(results: torch.Tensor) -> float | None:
    """Return the cap, given what a model made of `HUGE_LOGITS`. Only a soft cap makes them equal, and equal to it."""
    first, second = results.tolist()
    return first if first == second else None


def parts(model: nn.Module, modules: dict[str, str], plan: Plan) -> Iterator[tuple[str, nn.Module]]:
    for point in plan.points:
        if point.kind == "part" and point.name in modules:
            yield point.name, model.get_submodule(modules[point.name])


def read_engine(
    model: nn.Module, modules: dict[str, str], plan: Plan, attention: PartReader, routing: PartReader, head: PartReader
) -> dict[str, Any]:
    """Return an engine's `Settings` as a dict. `head` is called with the model, the other readers with each part."""
    settings = Settings()
    with reading(settings, "", "the settings"), torch.no_grad():
        reference = records.build(Settings, plan.settings)
        tables = EngineTables(model, reference, plan.max_positions)
        readers = {"attention": attention, "rotary table": tables.read, "routing": routing, **COMMON_READERS}
        for point, module in parts(model, modules, plan):
            for what, reader in readers.items():
                with reading(settings, point, f"its {what}"):
                    reader(settings, point, module)
            if reference.has(point, Setting.TIME_STEP) and not settings.has(point, Setting.TIME_STEP):
                settings.put(point, Setting.TIME_STEP, None)
        with reading(settings, plan.head, "its soft cap"):
            head(settings, plan.head, model)
    return dataclasses.asdict(settings)


def norms(module: nn.Module) -> Iterator[tuple[str, nn.Module, float]]:
    """Yield (name, norm, epsilon) for each norm in `module` that has an epsilon attribute."""
    for name, inner in module.named_modules():
        if any("norm" in kind.__name__.lower() for kind in type(inner).__mro__):
            values = (getattr(inner, attribute, None) for attribute in EPSILON_ATTRIBUTES)
            epsilon = next((value for value in values if isinstance(value, float | int)), None)
            if epsilon is not None:
                yield name, inner, float(epsilon)


def _read_epsilons(settings: Settings, point: str, module: nn.Module) -> None:
    for name, norm, epsilon in norms(module):
        used = _measured_epsilon(norm, epsilon)
        # The measurement is rough in 16 bits, so it overrules the attribute only where the two are far apart.
        settings.put(point, Setting.EPSILON, epsilon if used is None or 0.5 < used / epsilon < 2 else used, name)


def _measured_epsilon(norm: nn.Module, stated: float) -> float | None:
    """Measure the epsilon that the norm's kernel really adds, or return None if it cannot be measured.

    For an input of magnitude a, the output is a / sqrt(a² + epsilon) times the output for a large input.
    """
    weight = getattr(norm, "weight", None)
    if not torch.is_tensor(weight) or weight.ndim != 1 or len(weight) % 2 or stated <= 0:
        return None
    signs = torch.tensor([[1.0, -1.0]]).repeat(1, len(weight) // 2)
    size = 2.0 ** round(math.log2(stated) / 2)
    try:
        offset, small, large = (
            returned_values(norm.forward((signs * scale).to(weight.device, weight.dtype)))[0].double()
            for scale in (0.0, size, 64 * size)
        )
        ratio = float((small - offset).norm() / (large - offset).norm())
    except Exception as error:  # a gated or grouped norm needs more than one plain tensor
        stop_if_exhausted(error)
        return None
    return float(f"{size**2 * (ratio**-2 - 1):.1g}") if _LINEAR < ratio < 1 else None


def _read_activations(settings: Settings, point: str, module: nn.Module) -> None:
    for name, function in _activations(module, ""):
        if (curve := _evaluated(function)) is not None:
            settings.put(point, Setting.ACTIVATION, curve, name)


def _activations(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost weightless functions of one tensor that are named or defined as activations."""
    for attribute, member in {**vars(module), **module._modules}.items():
        if not isinstance(member, nn.Module):
            if attribute in _ACTIVATIONS and callable(member):
                yield prefix + attribute, member
        elif (attribute in _ACTIVATIONS or "activation" in type(member).__module__) and _is_plain(member):
            yield prefix + attribute, member
        else:
            yield from _activations(member, f"{prefix}{attribute}.")


def _is_plain(module: nn.Module) -> bool:
    arguments = inspect.signature(module.forward).parameters.values()
    required = [a for a in arguments if a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD]
    return len(required) <= 1 and not has_parameters(module)


def put_fused_activation(settings: Settings, point: str, name: str, holder: str) -> None:
    """Record a fused expert kernel's activation by its name, since the kernel cannot evaluate it in isolation."""
    if function := _FUSED_ACTIVATIONS.get(name.removesuffix("_no_mul")):
        settings.put(point, Setting.ACTIVATION, _evaluated(function), holder)


def _evaluated(function: Any) -> list[float] | None:
    """Return the activation's values at `ACTIVATION_INPUTS`, or None if one is not finite.

    The input has two equal columns. A gated function multiplies them into one, so their order does not matter.
    """
    inputs = torch.tensor(ACTIVATION_INPUTS, dtype=torch.float32, device="cpu")
    if isinstance(function, nn.Module) and "forward" not in vars(function):
        function = getattr(function, "forward_native", function.forward)  # kernels refuse such a narrow input
    output = function(inputs[:, None].repeat(1, 2))
    curve = output[:, 0] / inputs if output.shape[1] == 1 else output[:, 0]
    return curve.tolist() if curve.isfinite().all() else None


def _read_time_step(settings: Settings, point: str, module: nn.Module) -> None:
    for inner in module.modules():
        for limit in (getattr(inner, attribute, None) for attribute in TIME_STEP_ATTRIBUTES):
            if isinstance(limit, tuple | list) and (limit[0] > 0 or limit[1] < torch.inf):
                settings.put(point, Setting.TIME_STEP, f"{limit[0]:g} to {limit[1]:g}")


COMMON_READERS: dict[str, PartReader] = {
    "epsilon": _read_epsilons,
    "activation": _read_activations,
    "time step limit": _read_time_step,
}
