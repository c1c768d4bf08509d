"""Sample rotary tables: an engine's stored one, or what a rotary module of transformers computes."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from difftest.observe.steps import dtype_name
from difftest.trace.settings import RotaryCall, RotaryTable, Setting, Settings, rotary_positions


class ComputedTables:
    """Rotary tables computed by transformers' modules, cached so that layers sharing a module evaluate it once."""

    def __init__(self, max_positions: int | None) -> None:
        self._positions = rotary_positions(max_positions)
        self._known: dict[tuple[int, str], RotaryTable] = {}

    def of(self, module: nn.Module, call: RotaryCall) -> RotaryTable:
        key = id(module), repr(call)
        if key not in self._known:
            self._known[key] = self._compute(module, call)
        return self._known[key]

    def _compute(self, module: nn.Module, call: RotaryCall) -> RotaryTable:
        # Some modules change their frequencies with the sequence length, so evaluate a copy, one position at a time.
        config = getattr(module, "config", None)
        module = copy.deepcopy(module, {id(config): config})
        like = torch.zeros(1, 1, 1, dtype=torch.float32, device=next(module.buffers()).device)
        rows = []
        for position in self._positions:
            ids = torch.full((*call.position_axes, 1), position, device=like.device)
            output = module.forward(like, ids, *call.args, **call.kwargs)
            both = (output.real, output.imag) if torch.is_tensor(output) else output
            rows.append(torch.stack([half.reshape(-1, half.shape[-1])[0] for half in both]))
        cos, sin = _one_per_pair(torch.stack(rows, 1).float()).tolist()
        return RotaryTable(positions=self._positions, cos=cos, sin=sin)


def _one_per_pair(table: torch.Tensor) -> torch.Tensor:
    """Keep one value per pair of channels in `table` [2, positions, width]. Most models repeat each value."""
    half = table.shape[-1] // 2
    for first, second in ((table[..., :half], table[..., half:]), (table[..., ::2], table[..., 1::2])):
        if torch.equal(first, second):
            return first
    return table


class EngineTables:
    """The reader of an engine's rotary tables: its `cos_sin_cache`, or a rotary module reused from transformers."""

    def __init__(self, model: nn.Module, reference: Settings, max_positions: int | None) -> None:
        self._calls, self._positions = reference.rotary_calls, rotary_positions(max_positions)
        self._computed = ComputedTables(max_positions)
        kinds = {call.kind for call in self._calls.values()}
        self._borrowed = [(name, inner) for name, inner in model.named_modules() if type(inner).__name__ in kinds]

    def read(self, settings: Settings, point: str, module: nn.Module) -> None:
        # A sparse layer's indexer has a table of its own.
        own = (inner for name, inner in module.named_modules(remove_duplicate=False) if "indexer" not in name)
        if stored := [inner for inner in own if torch.is_tensor(getattr(inner, "cos_sin_cache", None))]:
            self._read_stored(settings, point, stored[0])
        elif call := self._calls.get(point):
            alike = [
                inner
                for name, inner in self._borrowed
                if name.rpartition(".")[2] == call.attribute and type(inner).__module__.startswith("transformers")
            ]
            for inner in [inner for inner in alike if len(alike) == 1 or inner in module.modules()]:
                settings.put_table(point, self._computed.of(inner, call))

    def _read_stored(self, settings: Settings, point: str, rotary: Any) -> None:
        cache = rotary.cos_sin_cache
        positions = [position for position in self._positions if position < len(cache)]
        if not positions:  # a table that is filled on first use
            return
        cos, sin = (half.tolist() for half in cache[positions].flatten(1).float().chunk(2, -1))
        settings.put_table(point, RotaryTable(positions=positions, cos=cos, sin=sin, dtype=dtype_name(cache)))
        settings.put(point, Setting.PAIRS, "halves" if rotary.is_neox_style else "neighbours")
