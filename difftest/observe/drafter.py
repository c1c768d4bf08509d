"""Trace the weights of an engine's drafter, as the probe does those of its model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from difftest.observe.crash import crash_context
from difftest.observe.probe import Probe
from difftest.observe.provenance import Provenance
from difftest.observe.weights import Audit, held_tensors
from difftest.observe.wrapping import wrapped
from difftest.trace import records
from difftest.trace.capture import Loaded


def _named_in_crashes(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Keep a crash on a drafter's tensor from being placed at the model's tensor of the same name."""
    for name, tensor in weights:
        crash_context.tensor = f"drafter.{name}"
        yield name, tensor


class DrafterTrace:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._model: Any = None
        self._loaded: Loaded | None = None
        self._unwritten: dict[str, torch.Tensor] = {}

    @contextmanager
    def loading(self, model: torch.nn.Module) -> Iterator[None]:
        """Track the weights that are copied into `model` in this block, if it is the first drafter to load."""
        launch = self._probe.launch
        if launch.served or model is self._probe.model or self._model is not None or not hasattr(model, "load_weights"):
            yield
            return
        self._model, provenance = model, Provenance(model)

        def load_weights(original: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
            with provenance.watching():
                return original(_named_in_crashes(provenance.follow(weights)), *args, **kwargs)

        with wrapped(model, "load_weights", load_weights):
            yield
        crash_context.tensor = None
        audit = Audit(model, provenance, getattr(torch, launch.dtype))
        audit.verify()
        # A prediction layer's loader is offered the whole checkpoint.
        own = set(launch.speculation.tensors if launch.speculation else ())
        arrivals = {name: found for name, found in audit.arrivals.items() if name in own or found.parameters or not own}
        self._unwritten = {name: provenance.targets[name] for name in audit.unwritten}
        self._loaded = Loaded(
            rank=self._probe.rank,
            model_class=type(model).__name__,
            arrivals=arrivals or None,
            unwritten=audit.unwritten if arrivals else {},
        )

    def write(self) -> None:
        """Write the record. Call this once the engine has given the drafter the model's embeddings and head."""
        if (loaded := self._loaded) is None:
            return
        held = dict(held_tensors(self._model))
        kept = {name for name, before in self._unwritten.items() if name in held and held[name].is_set_to(before)}
        loaded.unwritten = {name: share for name, share in loaded.unwritten.items() if name in kept}
        self._unwritten.clear()
        records.write(self._probe.root / f"drafter-{loaded.rank}.json", loaded)
