"""Give each of several forward passes that take turns on one model its own hooks and attributes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import overrides

_OF_A_MODULE = ("_forward_pre_hooks", "_forward_hooks", "_parameters", "_buffers", "_modules")


@dataclass
class OwnState:
    """What one pass has changed."""

    tables: dict[int, dict[Any, Any]] = field(default_factory=dict)
    modes: list[Any] = field(default_factory=list)
    """Its torch function modes, outermost first."""
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)


class SharedState:
    """The state of some models before any pass has changed it.

    That is each module's hooks, attributes, parameters and children, the functions of `torch.nn.functional`, and
    torch's modes. Attributes count because models keep some of an input's state there, such as its rotary offsets.
    """

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        modules = [vars(module) for model in models for module in model.modules()]
        self._live = [vars(torch.nn.functional), *modules, *(own[name] for own in modules for name in _OF_A_MODULE)]
        self._shared = [dict(table) for table in self._live]
        self._depth, self._grad_enabled = len(overrides._get_current_function_mode_stack()), torch.is_grad_enabled()

    def tensors(self) -> list[torch.Tensor]:
        return [value for table in self._shared for value in table.values() if torch.is_tensor(value)]

    def take_out(self) -> OwnState:
        """Undo the changes of the pass that has just run, and return them."""
        own = OwnState()
        for index, (live, shared) in enumerate(zip(self._live, self._shared, strict=True)):
            if len(live) != len(shared) or (live and not all(map(is_, live.values(), shared.values()))):
                own.tables[index] = dict(live)
                _assign(live, shared)
        while len(overrides._get_current_function_mode_stack()) > self._depth:
            own.modes.insert(0, overrides._pop_mode())
        torch.set_grad_enabled(self._grad_enabled)
        return own

    def put_in(self, own: OwnState) -> None:
        for index, table in own.tables.items():
            _assign(self._live[index], table)
        torch.set_grad_enabled(own.grad_enabled)
        for mode in own.modes:
            overrides._push_mode(mode)


def _assign(live: dict[Any, Any], wanted: dict[Any, Any]) -> None:
    """Change `live` in place, since a hook's handle refers to it. Only hooks depend on their order."""
    for key in [*live] if isinstance(live, OrderedDict) else live.keys() - wanted.keys():
        del live[key]
    live.update(wanted)
