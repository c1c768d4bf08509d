"""Read which rotary table each layer applies, and to which pairs of channels."""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch

from difftest.observe.settings_rotary import ComputedTables
from difftest.observe.wrapping import wrapped
from difftest.trace.settings import RotaryCall, Setting, Settings

_APPLIES = re.compile(r"apply_\w*(rotary|rope)")


def appliers(source: ModuleType) -> list[str]:
    """Return the names of the functions that apply a rotary table, in a model's source file."""
    functions = (name for name, value in vars(source).items() if callable(value) and not inspect.isclass(value))
    return [name for name in functions if _APPLIES.match(name)]


class RotaryWatch:
    """Hooks on the functions that apply rotary tables. Even a layer that uses no positions is passed a table."""

    subject = "the rotary table"

    def __init__(self, model: Any, parts: dict[str, Any], max_positions: int | None) -> None:
        self._model, self._parts, self._tables = model, parts, ComputedTables(max_positions)
        self._current: str | None = None
        self._made: list[tuple[torch.Tensor, Any, RotaryCall]] = []
        self._applied: dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}

    def install(self, stack: ExitStack) -> None:
        for name, module in self._model.named_modules():
            if any("inv_freq" in buffer for buffer, _ in module.named_buffers(recurse=False)):
                stack.enter_context(module.register_forward_hook(partial(self._note_table, name), with_kwargs=True))
        for point, module in self._parts.items():
            stack.enter_context(module.register_forward_pre_hook(partial(self._enter, point)))
        for source in {sys.modules[type(module).__module__] for module in self._parts.values()}:
            for name in appliers(source):
                stack.enter_context(wrapped(source, name, self._apply))

    def _enter(self, point: str, module: Any, args: Any) -> None:
        self._current = point

    def _note_table(self, name: str, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        ids = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value) and not value.is_floating_point()]
        if ids:
            call = RotaryCall(
                attribute=name.rpartition(".")[2],
                kind=type(module).__name__,
                position_axes=[*ids[0].shape[:-1]],
                args=[value for value in args if isinstance(value, str)],
                kwargs={key: value for key, value in kwargs.items() if isinstance(value, str)},
            )
            self._made.append((output if torch.is_tensor(output) else output[0], module, call))

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self._current is not None:
            self._applied.setdefault(self._current, (function, args, kwargs))
        return function(*args, **kwargs)

    def report(self, settings: Settings, point: str) -> None:
        if point not in self._applied:
            return
        function, args, kwargs = self._applied[point]
        given = {value.data_ptr() for value in (*args, *kwargs.values()) if torch.is_tensor(value)}
        sources = [(module, call) for table, module, call in self._made if table.data_ptr() in given]
        if not sources:
            settings.unread.setdefault(point, []).append("transformers builds its rotary table in model-specific code.")
            return
        settings.rotary_calls[point] = sources[0][1]
        table = self._tables.of(*sources[0])
        settings.put_table(point, table)
        if len(table.cos[0]) > 1 and args and (pairs := _pairs(partial(function, **kwargs), args)):
            settings.put(point, Setting.PAIRS, pairs)


def _pairs(rotate: Any, args: tuple[Any, ...]) -> str | None:
    """Return how `rotate` pairs channels: "neighbours", "halves", or None if that is unclear.

    A query's first two channels are rotated into the same two output channels only if they are a pair.
    """
    reached = []
    for channel in (0, 1):
        query = torch.zeros_like(args[0])
        query[..., channel] = 1
        output = rotate(query, *args[1:])
        rotated = output if torch.is_tensor(output) else output[0]
        reached.append(rotated.flatten(0, -2).ne(0).any(0).nonzero().flatten().tolist())
    if any(len(places) != 2 for places in reached):
        return None
    return "neighbours" if reached[0] == reached[1] else "halves"
