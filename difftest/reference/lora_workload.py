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

    In the first, the first adapter and the base model each put a prefix in the cache. In the second, the base model and
    every adapter ask for the adapter's prefix, which only that adapter may find. It asks for the base model's too.

    Last, one-token requests run alone, so that a step differs from the one before it only in its adapter.
    """
    names = [adapter.name for adapter in plan.adapters]
    for index, planned in enumerate(plan.inputs):
        source = next((other for other in plan.inputs if other.name == planned.repeats), None)
        plan.inputs[index] = replace(planned, adapter=source.adapter if source else names[index % len(names)])

    length, taken = min(_SHARED, (plan.max_positions or 1 << 30) // 2), {planned.name for planned in plan.inputs}
    one, other = filler(length, 53), filler(length, 31)
    added: list[PlannedInput] = []

    def unique(name: str) -> str:
        while name in taken:
            name += "+"
        taken.add(name)
        return name

    def add(name: str, adapter: str | None, shared: list[int], purpose: str | None) -> PlannedInput:
        ids = shared + filler(2 + len(added) % 3, 7 * len(added))
        turn = int(purpose is not None) if ServingPath.BATCH in plan.paths else len(added)
        planned = PlannedInput(name=unique(name), ids=ids, decode_ids=filler(2, 29), round=turn, derived=True)
        added.append(replace(planned, adapter=adapter, tenant=NO_SALT, adapter_test=purpose))
        return added[-1]

    first = add(f"lora-{names[0]}", names[0], one, None)
    add("base-model-first", None, other, None)
    add(f"lora-{names[0]}-again", names[0], one, AGAIN).repeats = (
        first.name if ServingPath.PREFIX in plan.paths else None
    )
    for adapter in [None, *names[1:]]:
        add(f"lora-{adapter}" if adapter else "base-model", adapter, one, MIXED)
    add(f"lora-{names[0]}-after-base", names[0], other, MIXED)
    for adapter in [*names[:2], None]:
        name, turn = unique(f"lora-{adapter}-alone" if adapter else "base-model-alone"), added[-1].round + 1
        alone = PlannedInput(name=name, ids=filler(1, 11), decode_ids=filler(1, 17), round=turn, derived=True)
        added.append(replace(alone, adapter=adapter))

    last = max(planned.round for planned in plan.inputs)
    if ServingPath.REUSE in plan.paths:  # the one-token prompt stays in the last round, after every slot was used
        plan.inputs = [replace(p, round=last + len(added)) if p.round == last else p for p in plan.inputs]
    else:
        last += 1
    plan.inputs += [replace(planned, round=last + planned.round) for planned in added]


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
