"""Run transformers models with LoRA adapters, through peft's layers.

A model keeps its own modules and their names, so hooks, points and parameters are the same with and without an adapter.
While an adapter is in use, each module that it changes hands its calls to peft's layer for that module.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from difftest.checkpoint.lora.injected import Injected, Placed, peft_config, shown, stored_tensors
from difftest.errors import CouldNotTest
from difftest.trace.lora import LoraAdapter

_SAME = torch.finfo(torch.bfloat16).eps
"""A stored copy of a base weight may have been rounded to the dtype that the adapter was trained in."""
_active: ContextVar[str | None] = ContextVar("adapter", default=None)
"""The adapter in use. It is a context variable because a streamed model runs several inputs by turns."""


class PeftAdapters:
    """A case's adapters, for any number of models of one architecture. Outside `using`, a model is the base model."""

    def __init__(self, adapters: Sequence[LoraAdapter]) -> None:
        self._adapters = adapters
        self._factors: dict[tuple[str, str], float] = {}
        self._attached: WeakKeyDictionary[Any, dict[str, Injected]] = WeakKeyDictionary()

    def attach(self, model: Any) -> dict[str, Injected]:
        """Load the adapters for `model`, unless that was done before, and return each one's layers."""
        if self._adapters and model not in self._attached:
            loaded = {adapter.name: _load(model, adapter) for adapter in self._adapters}
            by_module: dict[str, dict[str, Any]] = {}
            for adapter, injected in loaded.items():
                for name, layer in (injected.layers | injected.copies).items():
                    by_module.setdefault(name, {})[adapter] = layer
            for name, layers in by_module.items():
                module = model.get_submodule(name)
                for layer in (layer for layer in layers.values() if hasattr(layer, "lora_A")):
                    layer.base_layer.forward = module.forward  # so that a change to the model reaches peft's layer
                module.forward = partial(self._forward, name, layers, module.forward)
            self._attached[model] = loaded
        return self._attached[model] if self._adapters else {}

    @contextmanager
    def using(self, adapter: str | None) -> Iterator[None]:
        token = _active.set(adapter)
        try:
            yield
        finally:
            _active.reset(token)

    @contextmanager
    def scaled(self, adapter: str, module: str, factor: float) -> Iterator[None]:
        """Multiply an adapter's update of one module by `factor` in this block."""
        self._factors[adapter, module] = factor
        try:
            yield
        finally:
            del self._factors[adapter, module]

    def _forward(self, name: str, layers: dict[str, Any], base: Any, /, *args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        if active is None or active not in layers or not (factor := self._factors.get((active, name), 1.0)):
            return base(*args, **kwargs)
        adapted = layers[active](*args, **kwargs)
        return adapted if factor == 1 else torch.lerp(base(*args, **kwargs), adapted, factor)


def _load(model: Any, adapter: LoraAdapter) -> Injected:
    folder = Path(adapter.folder)
    injected = Injected(model, peft_config(folder))
    placed = injected.place(stored_tensors(folder))
    _refuse_new_base_weights(adapter, injected, placed)
    injected.load(placed)
    return injected


def _refuse_new_base_weights(adapter: LoraAdapter, injected: Injected, placed: Placed) -> None:
    parameters = injected.peft_model.state_dict()
    for name, stored in placed.base.items():
        ours = parameters[name].to("cpu", torch.float32)
        if not (stored.float() - ours).norm(dim=-1).le(_SAME * ours.norm(dim=-1) + 1e-6).all():
            raise CouldNotTest(
                f'Adapter "{adapter.name}" holds its own {shown(name)}, which differs from the base model\'s. '
                "peft would use it, and no engine does. Merge the adapter with peft's merge_and_unload, and test the "
                "result."
            )
