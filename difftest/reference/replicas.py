"""Give every data-parallel replica requests of its own, since a replica that runs nothing has not been tested."""

from __future__ import annotations

from dataclasses import replace

from difftest.trace.plan import Plan, PlannedInput

_TEXT_INPUTS = 4
"""How many of the case's text inputs each further replica gets. The case may have hundreds."""


def with_replicas(plan: Plan, replicas: int) -> Plan:
    """Return the plan with copies of some inputs for each replica but the first, which runs all the plan's inputs.

    A replica's copies are sent one round later than those of the replica before it. So replicas that share experts run
    different tokens in the same step, and a result that goes back to the wrong one shows. Each also runs while others
    are idle.
    """
    if replicas == 1 or any(planned.replica for planned in plan.inputs):
        return plan
    turns = {number: turn for turn, number in enumerate(sorted({planned.round for planned in plan.inputs}))}
    inputs = [replace(planned, round=turns[planned.round]) for planned in plan.inputs]
    chosen, taken = _chosen(inputs), {planned.name for planned in inputs}
    for replica in range(1, replicas):
        suffix = f" on replica {replica}"
        while any(planned.name + suffix in taken for planned in chosen):
            suffix += "+"
        inputs += [_copy(planned, replica, suffix) for planned in chosen]
    return replace(plan, inputs=inputs)


def _chosen(inputs: list[PlannedInput]) -> list[PlannedInput]:
    """Return the first few text inputs, the first with media, and those that take the paths of `effort: quick`."""
    quick = [p for p in inputs if p.effort == "quick" and not (p.group or p.prefill_of)]
    text = [planned for planned in quick if not (planned.media or planned.derived)]
    chosen = [*text[:_TEXT_INPUTS], *[p for p in quick if p.media][:1], *(p for p in quick if p.derived)]
    names = {name for planned in chosen for name in (planned.name, planned.repeats)}
    return [planned for planned in quick if planned.name in names]


def _copy(planned: PlannedInput, replica: int, suffix: str) -> PlannedInput:
    copy = replace(
        planned,
        name=planned.name + suffix,
        replica=replica,
        copy_of=planned.name,
        round=planned.round + replica,
        repeats=planned.repeats and planned.repeats + suffix,
        derived=True,
    )
    return copy if planned.media else replace(copy, prompt=None, messages=None)  # all replicas share one tokenizer
