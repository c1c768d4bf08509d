"""Run the reference on many inputs a layer at a time, so that each layer's weights are read once for all of them.

Each input's work is an ordinary function that calls the model, and runs in a greenlet. A hook before each layer hands
control back to the scheduler, which lets every input that waits at the earliest layer run it. The inputs are not
batched: each does exactly the arithmetic that it would do alone. While an input waits, its hooks are taken off the
model (`own_state`) and its tensors are on disk (`parking`).
"""

from __future__ import annotations

import ctypes
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from difftest.reference.offload import tensor as offloaded
from difftest.reference.offload.own_state import OwnState, SharedState
from difftest.reference.offload.parking import Parking, address
from difftest.reference.offload.store import WeightStore
from difftest.trace.plan import Point


@dataclass(frozen=True, eq=False)
class _Stop:
    """A module before which an input waits for the others."""

    module: torch.nn.Module
    order: float | None
    """How far through the model it is, from 0 to 1. None for the model itself, where a pass starts."""
    layer: int | None = None
    holds: bool = False
    """Whether its weights are held. A lone matrix stays in the scratch buffer anyway."""


@dataclass(eq=False)
class _Task:
    work: Callable[[], Any]
    coroutine: Any = None
    result: Any = None
    at: _Stop | None = None
    passes: int = 0
    """The forward passes that it has started."""
    own: OwnState = field(default_factory=OwnState)
    parking: Parking | None = None
    entry: int | None = None
    """The id of the frame from which the model's code was entered. The frame itself would keep the logits alive."""

    def run(self) -> None:
        self.result = self.work()


class Lockstep:
    def __init__(self, models: Sequence[Any], points: Sequence[Point], store: WeightStore, folder: Path | None) -> None:
        self._models, self._points, self._store, self._folder = models, points, store, folder
        self._waiting: list[_Task] = []

    def run(self, work: Sequence[Callable[[], Any]], advanced: Callable[[int, float | None], None]) -> list[Any]:
        """Call each of `work`, and return the results.

        `advanced(index, passes)` is told how many forward passes one of them has made so far, or None when it is done.
        """
        _allow_open_files()
        tasks = {_Task(one): index for index, one in enumerate(work)}
        self._waiting = [*tasks]

        def resume(task: _Task) -> None:
            self._resume(task)
            if task.at is None:
                advanced(tasks[task], None)
            elif task.at.order is not None:
                advanced(tasks[task], task.passes - 1 + task.at.order)

        with ExitStack() as stack:
            for stop in (stop for model in self._models for stop in _stops(model, self._points)):
                stack.enter_context(stop.module.register_forward_pre_hook(partial(self._wait, stop), prepend=True))
            self._state, self._scheduler = SharedState(self._models), getcurrent()
            self._shared = {address(t) for t in self._state.tensors() if not isinstance(t, offloaded.OffloadedTensor)}
            stack.callback(self._abandon)
            for task in tasks:
                task.coroutine = greenlet(task.run)
                resume(task)
            while self._waiting:
                stop = self._next_stop()
                group = [task for task in self._waiting if task.at is stop]
                if stop.order is None:
                    self._store.free_scratch_buffer()  # the head's is far larger than a layer needs
                _release_freed_memory()
                with self._store.cache.holding() if stop.holds and len(group) > 1 else nullcontext():
                    for task in group:
                        resume(task)
        return [task.result for task in tasks]

    def _next_stop(self) -> _Stop:
        """Return the earliest stop of the pass that is under way. If there is none, the first input starts one."""
        stops = [task.at for task in self._waiting if task.at is not None]
        return min(stops, key=lambda stop: 2 if stop.order is None else stop.order)

    def _resume(self, task: _Task, how: str = "switch") -> None:
        """Let `task` run until its next stop or its end."""
        self._running, task.at = task, None
        self._state.put_in(task.own)
        try:
            getattr(task.coroutine, how)()
        finally:
            task.own = self._state.take_out()
            if task.coroutine.dead:
                self._waiting.remove(task)
                task.own, task.parking, task.entry = OwnState(), None, None

    def _wait(self, stop: _Stop, module: Any, args: Any) -> None:
        task, caller = self._running, sys._getframe(1)
        if stop.order is None:
            task.passes, task.entry, task.parking = task.passes + 1, id(caller), None
        # An input that is alone has no one to make room for. Before its pass starts, it holds little.
        if stop.order is None or task.entry is None or len(self._waiting) == 1:
            parked: Any = nullcontext()
        else:
            frames = takewhile(lambda frame: id(frame) != task.entry, (frame for frame, _ in walk_stack(caller)))
            task.parking = task.parking or Parking(self._folder, self._shared)
            parked = task.parking.parked(frames, stop.layer)
        with parked:
            task.at = stop
            self._scheduler.switch()

    def _abandon(self) -> None:
        """Unwind the inputs that are still waiting after one has failed."""
        for task in [task for task in self._waiting if task.coroutine]:
            with suppress(Exception):
                self._resume(task, "throw")


def _stops(model: Any, points: Sequence[Point]) -> list[_Stop]:
    """Return the model, then its vision tower's, embeddings, blocks and head, as far as they have offloaded weights.

    The tower comes first, so that text inputs wait for those with images. Any other order would only cost reads.
    """
    outer = sorted((point for point in points if point.block is None), key=lambda point: not point.tower)
    layers = {model.get_submodule(point.name): None if point.tower else point.layer for point in outer}
    towers = sum(point.tower for point in outer)
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    inner = {module for holder in layers for module in holder.modules()}
    embeddings = [module for module in embeddings if module not in inner]
    modules = [*[*layers][:towers], *embeddings, *[*layers][towers:], model.get_output_embeddings()]
    stops = [_Stop(model, None)]
    for index, module in enumerate(dict.fromkeys(module for module in modules if module is not None)):
        if weights := [p for p in module.parameters() if isinstance(p, offloaded.OffloadedTensor)]:
            lone = isinstance(module, torch.nn.Linear) and max(p.nbytes for p in weights) <= offloaded.SLICE_BYTES
            stops.append(_Stop(module, index / len(modules), layers.get(module), holds=not lone or len(weights) > 1))
    return stops


def _release_freed_memory() -> None:
    """Make glibc give freed memory back. The waiting inputs' small objects lie between the freed tensors."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _allow_open_files() -> None:
    """Raise the limit on open files as far as is allowed, since every waiting input has a few."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
