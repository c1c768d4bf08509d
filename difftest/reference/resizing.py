"""Recognise an image that the engine resized on a GPU.

On a CPU, torchvision resizes 8-bit images in integers, and rounds between its two passes. On a GPU it resizes in
floating point and rounds once, which moves many pixels by a level. That is rounding, not a fault. transformers also
replaces Lanczos with bicubic there, which is a different filter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_EXPLAINED = 0.25
"""A way of resizing explains the engine's pixels if it leaves at most this share of their distance from ours."""
_LEVEL_SPREAD = 1.5
"""How much larger one level of 255 can be in one normalised channel than in another."""


@dataclass(frozen=True)
class Resize:
    """How the engine resized its images, if not as the reference does."""

    encoded: dict[str, Any]
    """The processor's outputs that the engine's are to be compared with."""
    in_float: bool = False
    other_filter: bool = False


class ResizingInFloat(TorchFunctionMode):
    """A mode in which 8-bit images are resized with a GPU's arithmetic and, with `bicubic`, its filter."""

    def __init__(self, bicubic: bool = False) -> None:
        super().__init__()
        self._bicubic = bicubic
        self.saw_lanczos = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is not torch.nn.functional.interpolate or args[0].dtype != torch.uint8:
            return func(*args, **kwargs)
        if kwargs.get("mode") == "lanczos":
            self.saw_lanczos, kwargs["mode"] = True, "bicubic" if self._bicubic else "lanczos"
        return func(args[0].float(), *args[1:], **kwargs).clamp_(0, 255).round_().to(torch.uint8)


def recognise(engine: Mapping[str, torch.Tensor], ours: dict[str, Any], encode: Callable[[], dict[str, Any]]) -> Resize:
    """Return how the engine resized. `ours` is the result of `encode`, which runs the reference's processor."""
    theirs = {
        name: values.float().reshape(ours[name].shape)
        for name, values in engine.items()
        if torch.is_tensor(ours.get(name)) and values.is_floating_point() and values.numel() == ours[name].numel()
    }

    def distance(encoded: dict[str, Any]) -> float:
        return sum(float((values - encoded[name]).norm()) for name, values in theirs.items())

    if not (limit := _EXPLAINED * distance(ours)) > 0:
        return Resize(ours)
    with ResizingInFloat() as mode:
        in_float = encode()
    if distance(in_float) <= limit:
        settled = {name: _with_ties(values, in_float[name], ours[name]) for name, values in theirs.items()}
        return Resize(in_float | settled, in_float=True)
    if mode.saw_lanczos:
        with ResizingInFloat(bicubic=True):
            return Resize(ours, other_filter=distance(encode()) <= limit)
    return Resize(ours)


def _with_ties(engine: torch.Tensor, in_float: torch.Tensor, in_integers: torch.Tensor) -> torch.Tensor:
    """Take the engine's value where it is one level from ours: two devices may round a half in opposite directions."""
    steps = (in_float - in_integers).abs()
    if not steps.any():
        return in_float
    level = steps[steps > 0].min()
    return torch.where((engine - in_float).abs() <= _LEVEL_SPREAD * level, engine.to(in_float.dtype), in_float)
