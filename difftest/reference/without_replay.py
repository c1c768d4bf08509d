"""Without transformers as the reference: hold an engine against another engine's capture, or against its own."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count, product

import torch

from difftest.reference import conventions
from difftest.reference.captured import CapturedInput, Rows, slot_values
from difftest.reference.replay import usable_length
from difftest.reference.step_files import CapturedSteps
from difftest.reference.tables import narrowed, packed
from difftest.trace import keys
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Replay, Series

_MOST_THREADS = 4
"""More would only wait for the interpreter's lock."""


class _Side:
    def __init__(self, plan: Plan, capture: Capture, replay: Replay) -> None:
        steps = CapturedSteps(capture)
        replay.gaps += steps.gaps
        self.blocks = [*next((aligned.modules for aligned in capture.aligned()), {})]
        self._inputs = {planned.name: CapturedInput(steps, planned, plan.inputs) for planned in plan.inputs}
        self._lengths = {p.name: usable_length(p, self._inputs[p.name], replay) for p in plan.inputs}

    def outputs(self, name: str, layer: int | None) -> list[Rows]:
        """Each reading of a block's output, or of the logits."""
        captured = self._inputs[name]
        if layer is not None:
            slots = captured.slots(self.blocks[layer], "out", 0)
        else:
            slots = {"out": captured.stored(keys.ALL_LOGITS)}
        if not any(slots.values()):
            return []
        layout, values = slot_values(slots)
        return [replace(layout, values=c.copies[0]).computed(self._lengths[name]) for c in conventions.readings(values)]


def against_itself(plan: Plan, capture: Capture) -> Replay:
    """Its decode steps against its prefill of the same tokens."""
    replay = Replay()
    side = _Side(plan, capture, replay)
    inputs = {planned.name: planned for planned in plan.inputs}
    for twin in plan.inputs:
        if planned := inputs.get(twin.prefill_of or ""):
            replay.series += _series(plan, planned, side, twin.name, side, len(planned.ids))
    return replay


def against_peer(plan: Plan, capture: Capture, peer: Capture) -> Replay:
    replay, of_peer = Replay(), Replay()
    side, other = _Side(plan, capture, replay), _Side(plan, peer, of_peer)
    replay.incomplete |= {name: f"as the reference, {reason}" for name, reason in of_peer.incomplete.items()}
    for planned in plan.inputs:
        replay.series += _series(plan, planned, side, planned.name, other, 0)
    return replay


def _series(plan: Plan, planned: PlannedInput, side: _Side, twin: str, other: _Side, start: int) -> list[Series]:
    layers = [*range(len(side.blocks) if len(side.blocks) == len(other.blocks) else 0), None]

    def measure(order: int, layer: int | None) -> Series | None:
        sides = product(side.outputs(planned.name, layer), other.outputs(twin, layer))
        pairs = [pair for both in sides if len((pair := _shared(*both, start))[0].values)]
        if not pairs:
            return None
        ours, theirs = _best(pairs)
        return Series(
            input=planned.name,
            point=plan.head if layer is None else side.blocks[layer],
            side="logits" if layer is None else "out",
            order=order,
            layer=layer,
            dtype=plan.dtype,
            positions=packed(ours.positions),
            steps=packed(ours.steps),
            error=packed(conventions.relative_error(ours.values, theirs.values)),
            noise=packed(torch.zeros(len(ours.values))),
        )

    # No layer waits for another here, so each core reads and compares whole tensors of its own.
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(min(threads, _MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return [series for series in pool.map(measure, count(), layers) if series is not None]
    finally:
        torch.set_num_threads(threads)


def _best(pairs: list[tuple[Rows, Rows]]) -> tuple[Rows, Rows]:
    """Where both sides have a residual to add, the sums are the first to be tried, and a stale one fits no worse."""
    if len(pairs) == 1:
        return pairs[0]
    sample = cache(lambda values: conventions.sample(values)[:])  # each reading is in several pairs
    return min(pairs, key=lambda pair: conventions.misfit(sample(pair[0].values), sample(pair[1].values)))


def _shared(ours: Rows, theirs: Rows, start: int) -> tuple[Rows, Rows]:
    if start or not torch.equal(ours.positions, theirs.positions):
        ours = ours.where(torch.isin(ours.positions, theirs.positions) & (ours.positions >= start))
        theirs = theirs.where(torch.isin(theirs.positions, ours.positions))
    width = min(ours.values.shape[1], theirs.values.shape[1])  # engines pad a vocabulary differently
    return replace(ours, values=narrowed(ours.values, width)), replace(theirs, values=narrowed(theirs.values, width))
