"""Give one attention module of the reference the engine's rotary table, or its way of pairing channels."""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack
from typing import Any

import torch

from difftest.engines.hf.settings.rotary import appliers
from difftest.observe.wrapping import wrap, wrapped
from difftest.trace.settings import RotaryTable

_ANGLE_ROUNDING = 2e-6


def replace_table(stack: ExitStack, model: Any, attention: Any, table: RotaryTable) -> None:
    """Pass `attention` the table of a rotary module that has the frequencies and the magnitude of `table`."""
    frequencies, magnitude = _fit(table)
    calls: dict[tuple[int, str], tuple[Any, ...]] = {}

    def note(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        layer_type = str([value for value in (*args, *kwargs.values()) if isinstance(value, str)])
        calls[id(module), layer_type] = output, module, args, kwargs

    def changed(value: Any) -> Any:
        for output, module, args, kwargs in [*calls.values()]:
            if value is output:
                return twins[id(module)](*args, **kwargs)
        return value

    def before(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return tuple(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}

    sources = [module for module in model.modules() if any("inv_freq" in name for name in module._buffers)]
    twins = {id(module): _twin(module, frequencies, magnitude) for module in sources}
    for module in sources:
        stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
    stack.enter_context(attention.register_forward_pre_hook(before, with_kwargs=True))


def _twin(module: Any, frequencies: torch.Tensor, magnitude: float) -> Any:
    """Return a copy of a rotary module with these frequencies and magnitude. It shares the module's hooks."""
    twin = copy.copy(module)
    twin._buffers = {
        name: frequencies.to(held) if "inv_freq" in name and held.shape == frequencies.shape else held
        for name, held in module._buffers.items()
    }
    vars(twin).update({name: magnitude for name in vars(module) if name.endswith("attention_scaling")})
    if isinstance(getattr(module, "rope_type", None), str):
        twin.rope_type = "default"  # a dynamic type would compute its frequencies again
    return twin


def _fit(table: RotaryTable) -> tuple[torch.Tensor, float]:
    """Return the frequency of each pair, and the magnitude. Each sampled position refines the earlier estimate."""
    rows = _complex(table)
    frequencies = torch.zeros(rows.shape[1], dtype=torch.float64)
    for position, row in zip(table.positions, rows, strict=True):
        frequencies += (row * torch.exp(-1j * frequencies * position)).angle() / position
    return frequencies, float(rows.abs().mean())


def agree(ours: RotaryTable, theirs: RotaryTable) -> bool:
    """Return whether the reference's table is the engine's, up to the rounding of its angles and its dtype."""
    fitted, wanted = _complex(ours)[: len(theirs.positions)], _complex(theirs)
    angles = torch.tensor(theirs.positions)[:, None] * _fit(theirs)[0].abs()
    limit = wanted.abs() * (torch.finfo(getattr(torch, theirs.dtype)).eps + _ANGLE_ROUNDING * (1 + angles))
    return fitted.shape == wanted.shape and bool(((fitted - wanted).abs() <= limit).all())


def _complex(table: RotaryTable) -> torch.Tensor:
    """Return the table as cos + i sin, [positions, pairs]."""
    return torch.complex(*(torch.tensor(half, dtype=torch.float64) for half in (table.cos, table.sin)))


def replace_pairs(stack: ExitStack, attention: Any, width: int, pairs: str) -> None:
    """Make `attention` pair the first `width` channels as `pairs`, by reordering them around its rotary function."""
    to_halves = torch.cat([torch.arange(0, width, 2), torch.arange(1, width, 2)])
    order = to_halves if pairs == "neighbours" else to_halves.argsort()

    def reordered(tensor: torch.Tensor, channels: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor[..., channels], tensor[..., width:]], -1)

    def rotate(original: Any, *args: Any, **kwargs: Any) -> Any:
        # The function takes a query and a key, or one of them, and returns as many tensors.
        count = 1 if torch.is_tensor(original(*args, **kwargs)) else 2
        result = original(*(reordered(tensor, order) for tensor in args[:count]), *args[count:], **kwargs)
        restored = tuple(reordered(tensor, order.argsort()) for tensor in ([result] if count == 1 else result))
        return restored[0] if count == 1 else restored

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        source = sys.modules[type(attention).__module__]
        with ExitStack() as inside:
            for name in appliers(source):
                inside.enter_context(wrapped(source, name, rotate))
            return original(*args, **kwargs)

    stack.callback(wrap(attention, "forward", forward))
