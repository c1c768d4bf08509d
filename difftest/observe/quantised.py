"""Find an engine's quantised kernels, and how each rounds, from the parameters that its layers hold after loading."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from difftest.checkpoint.rounding import FORMATS
from difftest.trace.plan import Plan
from difftest.trace.rounding import Kernel, Rounding

ActivationReader = Callable[[Any, Rounding | None], Rounding | None]
"""A function of a layer and the rounding that its parameters suggest, which returns how its kernel rounds its input."""

NVFP4 = Rounding("e2m1", 1, 16, static=True)
MXFP4 = Rounding("e2m1", 1, 32, power_of_two=True)
MXFP8 = Rounding("e4m3", 1, 32, power_of_two=True)

_WEIGHTS = ("weight", "weight_packed", "qweight")
_UNKNOWN = "Its kernel may quantise activations in a way that the replay does not model."


class QuantisedLayers:
    """The quantised layers of one rank's model."""

    def __init__(self, model: torch.nn.Module, activations: ActivationReader) -> None:
        self._kernels: dict[str, Kernel] = {}
        self.blind: dict[str, str] = {}
        """The engine's module -> why its rounding is unknown."""
        for name, layer in model.named_modules():
            weight = held(layer, *_WEIGHTS)
            if weight is None or weight.ndim < 2 or (weight.is_floating_point() and weight.itemsize > 1):
                continue
            weights = _weights(layer, weight)
            if weights is None and weight.itemsize == 1 and weight.dtype != torch.uint8:
                self.blind[name] = _UNKNOWN
            elif (inputs := activations(layer, _suggested(layer, weight, weights))) or weights:
                self._kernels[name] = Kernel(activations=inputs, weights=weights)

    def kernels(self, tensors: Mapping[str, set[str]], plan: Plan) -> list[Kernel]:
        """Return the kernels with the reference's parameters. `tensors` gives each module's checkpoint tensors."""
        found = []
        for name, kernel in self._kernels.items():
            parameters = {
                parameter for tensor in tensors.get(name, ()) for parameter in plan.parameters.get(tensor, ())
            }
            if matrices := sorted(parameter for parameter in parameters if not parameter.endswith("bias")):
                found.append(replace(kernel, parameters=matrices))
        return found


def held(layer: Any, *names: str) -> torch.Tensor | None:
    """Return the first of a linear layer's tensors that exists. For experts, it is that of the first projection."""
    found = (getattr(layer, prefix + name, None) for name in names for prefix in ("", "w13_"))
    return next((tensor for tensor in found if isinstance(tensor, torch.Tensor)), None)


def method_of(layer: Any) -> Any:
    """Return the object that runs a layer's matmul. With compressed-tensors, that is its scheme."""
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def _weights(layer: Any, weight: torch.Tensor) -> Rounding | None:
    """Return the form in which the layer holds its weight, or None if that is packed integers or unknown."""
    method = method_of(layer)
    name, scale = type(method).__name__.lower(), held(layer, "weight_scale_inv", "weight_scale")
    if scale is None:
        return None
    if "fp4" in name or (weight.dtype == torch.uint8 and scale.dtype == torch.float8_e4m3fn):
        return MXFP4 if "mxfp4" in name else NVFP4
    if weight.dtype not in FORMATS:
        return Rounding("e4m3", 1) if "fp8" in name and "w4" not in name else None  # repacked for Marlin
    form = FORMATS[weight.dtype]
    if scale.dtype == torch.uint8:
        return replace(MXFP8, format=form)
    if block := getattr(layer, "weight_block_size", None) or getattr(method, "weight_block_size", None):
        # DeepGEMM on Blackwell takes only powers of two, and packs their exponents into integers.
        exponents = not scale.is_floating_point() or bool((torch.frexp(scale.float())[0] == 0.5).all())
        return Rounding(form, block[0], block[1], power_of_two=exponents)
    return Rounding(form, 0 if scale.numel() == weight.shape[:-2].numel() else 1)


def _suggested(layer: Any, weight: torch.Tensor, weights: Rounding | None) -> Rounding | None:
    """Return the usual rounding of activations for such weights. A weight-only kernel repacks them into words."""
    static = held(layer, "input_scale", "input_global_scale") is not None
    if weights is None or weight.itemsize > 1:
        return None
    if weights.format == "e2m1":
        return NVFP4 if static and weights == NVFP4 else None
    if weights.columns:
        return replace(weights, rows=1)
    return Rounding(weights.format, 0 if static else 1, static=static)
