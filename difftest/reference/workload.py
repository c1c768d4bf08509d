"""Schedule a case's inputs so that they take the serving paths of a busy server, and add inputs where needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from difftest.findings import Gap, Stage
from difftest.trace.paths import ServingPath
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.speculation import decode_steps_needed

CHUNK = 64
"""Tokens per prefill chunk: a multiple of every backend's page size, and one block of a prefix cache."""
CROSSES_A_CHUNK = CHUNK + 24
_SHARED = CHUNK + 8
_DECODE_STEPS = 2

Filler = Callable[[int, int], list[int]]
"""A function from (count, offset into the filler text) to ordinary token ids."""


def arrange(plan: Plan, paths: list[str], filler: Filler) -> None:
    """Assign the plan's inputs to rounds, add the inputs that `paths` need, and set the prefill chunk size."""
    paths = _possible(plan, paths)
    inputs = plan.inputs
    names = {planned.name for planned in inputs}

    def derived(name: str, ids: list[int], repeats: str | None = None) -> PlannedInput:
        while name in names:
            name += "+"
        return PlannedInput(name=name, ids=ids, decode_ids=filler(_DECODE_STEPS, 29), repeats=repeats, derived=True)

    def text() -> list[PlannedInput]:
        return [planned for planned in inputs if not planned.media]

    needs_long_input = ServingPath.CHUNKS in paths or ServingPath.PREFIX in paths
    if needs_long_input and all(len(planned.ids) < CROSSES_A_CHUNK for planned in text()):
        inputs.append(derived("chunked", filler(CROSSES_A_CHUNK, 0)))
    for length in (5, 13, 7):
        if ServingPath.BATCH in paths and len({len(planned.ids) for planned in text()[1:]}) < 2:
            inputs.append(derived(f"batched-{length}", filler(length, length)))
    # The first text input runs alone, which shows whether a fault depends on a serving path.
    first = next(iter(text()), None)
    plan.inputs = [
        replace(planned, round=int(planned is not first) if ServingPath.BATCH in paths else index)
        for index, planned in enumerate(inputs)
    ]
    last = []
    if ServingPath.PREFIX in paths:
        prefix_source = next(planned for planned in text() if len(planned.ids) >= CROSSES_A_CHUNK)
        last.append(derived("repeated-prefix", prefix_source.ids[:_SHARED] + filler(7, 41), prefix_source.name))
    if ServingPath.REUSE in paths:
        last.append(derived("one-token", filler(1, 3)))
    for index, planned in enumerate(last):
        plan.inputs.append(replace(planned, round=len(inputs) + 1 + (0 if ServingPath.BATCH in paths else index)))
    plan.paths = paths
    if ServingPath.CHUNKS in paths:
        # A long prompt takes about four steps. A chunk covers any prompt with images, as some models cannot split one.
        images = [len(planned.ids) for planned in inputs if planned.media]
        plan.chunk = CHUNK * math.ceil(max([1, max(len(planned.ids) for planned in text()) // 4, *images]) / CHUNK)


def add_speculated(plan: Plan, draft_tokens: int, filler: Filler) -> None:
    """Add an input that decodes long enough for every outcome of a verify step, unless the plan has one."""
    needed, prompt = decode_steps_needed(draft_tokens), filler(5, 17)
    if not draft_tokens or any(len(p.decode_ids or ()) >= needed for p in plan.inputs if not p.media):
        return
    name, room = "speculated", (plan.max_positions or 1 << 30) - len(prompt) - 8
    while any(planned.name == name for planned in plan.inputs):
        name += "+"
    plan.inputs.append(
        PlannedInput(name=name, ids=prompt, decode_ids=filler(max(0, min(needed, room)), 23), derived=True)
    )


def _possible(plan: Plan, paths: list[str]) -> list[str]:
    """Return the paths that this model can take, and add a gap to the plan for each of the others."""
    reasons: dict[str, str] = {}
    if plan.max_positions and plan.max_positions < CROSSES_A_CHUNK + 16:
        reasons = dict.fromkeys((ServingPath.CHUNKS, ServingPath.PREFIX), "the model takes too few tokens")
    if plan.has_state:
        reasons.setdefault(ServingPath.PREFIX, "with a recurrent state it needs the stress workload of effort standard")
    left_to_stress = [ServingPath.PREFIX] if plan.has_state and plan.effort != "quick" else []
    for path in (path for path in paths if path in reasons and path not in left_to_stress):
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f'The "{path}" path was not exercised: {reasons[path]}.'))
    return [path for path in paths if path not in reasons]
