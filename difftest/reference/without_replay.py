"""Compare an engine's capture with another engine's, or with itself, when transformers is not the reference.

No values can be injected, so only block outputs and logits are compared, and errors accumulate over the layers.
"""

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

_MAX_THREADS = 4
"""More threads would only wait for the GIL."""


class _Outputs:
    """The block outputs and logits in one capture."""

    def __init__(self, plan: Plan, capture: Capture, replay: Replay) -> None:
        steps = CapturedSteps(capture)
        replay.gaps += steps.gaps
        self.blocks = [*{name: None for aligned in capture.aligned() for name in aligned.modules}]
        self._inputs = {planned.name: CapturedInput(steps, planned, plan.inputs) for planned in plan.inputs}
        self._lengths = {p.name: usable_length(p, self._inputs[p.name], replay) for p in plan.inputs}

    def outputs(self, name: str, layer: int | None) -> list[Rows]:
        """Return a block's output for input `name` under each convention. With `layer` None, return the logits."""
        source, length = self._inputs[name], self._lengths[name]
        slots = {"out": source.stored(keys.ALL_LOGITS)} if layer is None else source.slots(self.blocks[layer], "out", 0)
        if not any(slots.values()):
            return []
        layout, values = slot_values(slots)
        return [replace(layout, values=option.copies[0]).computed(length) for option in conventions.candidates(values)]


def compare_with_itself(plan: Plan, capture: Capture) -> Replay:
    """Compare the engine's decode steps with its prefill of the same tokens."""
    replay = Replay()
    side = _Outputs(plan, capture, replay)
    inputs = {planned.name: planned for planned in plan.inputs}
    for twin in plan.inputs:
        if planned := inputs.get(twin.prefill_of or ""):
            replay.series += _series(plan, planned, side, twin.name, side, len(planned.ids))
    return replay


def compare_with_peer(plan: Plan, capture: Capture, peer: Capture) -> Replay:
    """Compare the engine's capture with that of another engine, `peer`, on the same inputs."""
    replay, of_peer = Replay(), Replay()
    originals = replace(plan, inputs=[planned for planned in plan.inputs if not planned.copy_of])
    side, other = _Outputs(plan, capture, replay), _Outputs(originals, peer, of_peer)
    replay.incomplete |= {name: f"as the reference, {reason}" for name, reason in of_peer.incomplete.items()}
    for planned in plan.inputs:
        replay.series += _series(plan, planned, side, planned.copy_of or planned.name, other, 0)
    return replay


def _series(plan: Plan, planned: PlannedInput, side: _Outputs, twin: str, other: _Outputs, start: int) -> list[Series]:
    """Compare `planned` in `side` with the input named `twin` in `other`, from position `start` on.

    Blocks are compared only if both captures have the same number of them. The logits are always compared.
    """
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

    # The layers are independent here, so each thread reads and compares entire tensors, using one torch thread.
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(min(threads, _MAX_THREADS), initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return [series for series in pool.map(measure, count(), layers) if series is not None]
    finally:
        torch.set_num_threads(threads)


def _best(pairs: list[tuple[Rows, Rows]]) -> tuple[Rows, Rows]:
    """Return the pair of conventions whose values are closest. On a tie, the first pair wins."""
    if len(pairs) == 1:
        return pairs[0]
    sample = cache(lambda values: conventions.sample(values)[:])  # each convention is in several pairs
    return min(pairs, key=lambda pair: conventions.median_error(sample(pair[0].values), sample(pair[1].values)))


def _shared(ours: Rows, theirs: Rows, start: int) -> tuple[Rows, Rows]:
    """Restrict both sides to their common positions from `start` on, and to their common width."""
    if start or not torch.equal(ours.positions, theirs.positions):
        ours = ours.where(torch.isin(ours.positions, theirs.positions) & (ours.positions >= start))
        theirs = theirs.where(torch.isin(theirs.positions, ours.positions))
    width = min(ours.values.shape[1], theirs.values.shape[1])  # engines pad a vocabulary differently
    return replace(ours, values=narrowed(ours.values, width)), replace(theirs, values=narrowed(theirs.values, width))
