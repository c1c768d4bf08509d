"""Quantised experts, decoded one at a time from the parameters of an engine's layer. Both engines name them alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from difftest.checkpoint.rounding import rounded
from difftest.cpu.kernels import quantised
from difftest.cpu.kernels.experts import Experts
from difftest.trace.rounding import Rounding

Part = Callable[[str], Any]
"""A function from a suffix, such as "weight_scale", to one expert's share of that parameter, or None."""
Decode = Callable[[Part], torch.Tensor]
"""A function that returns one expert's weight as float32 [out, in]."""


@dataclass(frozen=True)
class Stack:
    """One projection of all of a layer's experts."""

    layer: Any
    prefix: str
    decode: Decode

    def __getitem__(self, expert: int) -> torch.Tensor:
        def part(suffix: str) -> torch.Tensor | None:
            held = getattr(self.layer, f"{self.prefix}_{suffix}", None)
            return None if held is None else held.data[expert]

        return self.decode(part)


@dataclass(frozen=True)
class Format:
    """How a layer stores its experts, and how its kernel rounds the input of each projection."""

    decode: Decode
    activations: Rounding | None = None
    scales: tuple[Any, Any] = (None, None)
    """The static scales of the two inputs."""

    def experts(self, layer: Any, *settings: Any) -> Experts:
        """Return the layer's experts. `settings` are the arguments of `Experts` after its weights."""
        experts = Experts(Stack(layer, "w13", self.decode), Stack(layer, "w2", self.decode), *settings)
        if self.activations is None:
            return experts
        first, second = (partial(rounded, rounding=self.activations, scale=scale) for scale in self.scales)
        return replace(experts, round_input=first, round_inner=second)


PLAIN = Format(lambda part: part("weight"))


def scaled(block: Sequence[int] | None, part: Part) -> torch.Tensor:
    """Decode FP8 or INT8 with a scale per block, per row or per expert."""
    weight, scale = part("weight"), part("weight_scale_inv")
    return quantised.from_fp8(weight, part("weight_scale") if scale is None else scale, [len(weight)], block)


def gptq(bits: int, reordered: bool, part: Part) -> torch.Tensor:
    groups = part("g_idx") if reordered else None
    return quantised.from_packed_integers(part("qweight").T, part("scales").T, bits, None, groups)


def awq(part: Part) -> torch.Tensor:
    return quantised.from_awq(part("qweight"), part("scales"), part("qzeros"))


def packed(bits: int, transposed: bool, part: Part) -> torch.Tensor:
    """Decode compressed-tensors' packed integers."""
    held = (part(suffix) for suffix in ("weight_packed", "weight_scale", "weight_zero_point"))
    words, scale, zero_point = (tensor.T if transposed and tensor is not None else tensor for tensor in held)
    return quantised.from_packed_integers(words, scale, bits, zero_point)


def mxfp4(part: Part) -> torch.Tensor:
    return quantised.from_fp4(part("weight"), part("weight_scale"))


def nvfp4(layer: Any, activations: Rounding | None) -> Format:
    """Return compressed-tensors' NVFP4. As in both engines, the up projection takes the gate's global scale."""

    def decode(part: Part) -> torch.Tensor:
        factor = 1 / part("weight_global_scale").flatten()[0]
        return quantised.from_fp4(part("weight_packed"), part("weight_scale"), factor)

    if activations is None:
        return Format(decode)
    return Format(decode, activations, (1 / layer.w13_input_global_scale.min(), 1 / layer.w2_input_global_scale.min()))
