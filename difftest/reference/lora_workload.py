"""Give a plan's inputs their adapters, and add the requests that mix the adapters with the base model."""

from __future__ import annotations

from dataclasses import replace

from difftest.reference.workload import CHUNK, Filler
from difftest.trace.lora import AGAIN, MIXED
from difftest.trace.paths import ServingPath
from difftest.trace.plan import NO_SALT, Plan, PlannedInput

_SHARED = CHUNK + 2
"""The tokens that the added requests share: more than a block of any backend's prefix cache."""
_MOST_IN_STRESS = 2
"""The adapters that the stress workload uses. An engine with too few slots for all would not fill its widest batch."""


def arrange(plan: Plan, filler: Filler) -> None:
    """Spread the plan's inputs over its adapters, and add two rounds of requests that begin with the same tokens.

    The first adapter runs alone, and fills the prefix cache. Then the base model and every adapter run in one batch, in
    which only the first adapter may find that prefix.
    """
    names = [adapter.name for adapter in plan.adapters]
    for index, planned in enumerate(plan.inputs):
        source = next((other for other in plan.inputs if other.name == planned.repeats), None)
        plan.inputs[index] = replace(planned, adapter=source.adapter if source else names[index % len(names)])

    last = max(planned.round for planned in plan.inputs)
    if ServingPath.REUSE in plan.paths:  # the one-token prompt stays in the last round, after every slot was used
        plan.inputs = [replace(p, round=last + len(names) + 2) if p.round == last else p for p in plan.inputs]
    else:
        last += 1
    length = min(_SHARED, (plan.max_positions or 1 << 30) // 2)
    shared, taken = filler(length, 53), {planned.name for planned in plan.inputs}

    def add(name: str, adapter: str | None, number: int, purpose: str | None) -> PlannedInput:
        while name in taken:
            name += "+"
        taken.add(name)
        together = min(number, 1) if ServingPath.BATCH in plan.paths else number
        ids = shared + filler(2 + number % 3, 7 * number)
        added = PlannedInput(name=name, ids=ids, decode_ids=filler(2, 29), round=last + together, derived=True)
        plan.inputs.append(replace(added, adapter=adapter, tenant=NO_SALT, adapter_test=purpose))
        return plan.inputs[-1]

    first = add(f"lora-{names[0]}", names[0], 0, None)
    again = add(f"lora-{names[0]}-again", names[0], 1, AGAIN)
    again.repeats = first.name if ServingPath.PREFIX in plan.paths else None
    for number, adapter in enumerate([None, *names[1:]], start=2):
        add(f"lora-{adapter}" if adapter else "base-model", adapter, number, MIXED)


def spread(plan: Plan) -> Plan:
    """Return the plan with its stress requests spread over the base model and the first adapters.

    Requests with the same tokens get the same adapter, so that one replay can serve for all of them.
    """
    choices = [*(adapter.name for adapter in plan.adapters[:_MOST_IN_STRESS]), None]
    by_tokens: dict[tuple[int, ...], str | None] = {}
    inputs = {planned.name: planned for planned in plan.inputs}
    for planned in (planned for planned in plan.inputs if planned.group and not planned.media):
        chosen = by_tokens.setdefault(tuple(planned.ids), choices[len(by_tokens) % len(choices)])
        inputs[planned.name] = replace(planned, adapter=inputs[planned.repeats].adapter if planned.repeats else chosen)
    return replace(plan, inputs=[*inputs.values()])
