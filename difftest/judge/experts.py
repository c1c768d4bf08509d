"""Expert parallelism: check that each rank holds the weights of the experts that it runs, and that tokens reach it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from difftest.findings import Code, Gap, Stage
from difftest.judge.evidence import Evidence
from difftest.judge.weight_faults import Fault
from difftest.trace.capture import Arrival

_EXPERT_WEIGHT = re.compile(r"\.experts\.(\d+)\..*weight$")
_SLOT = re.compile(r"\[(\d+)[,\]]")


def faults(evidence: Evidence) -> Iterator[Fault]:
    """Yield each expert's tensor that was loaded into another place than the one in which the engine runs that expert.

    This needs no token to reach the expert. A checkpoint that stacks its experts in one tensor is not covered.
    """
    if len(evidence.loaded) != len(evidence.aligned):
        return
    plan, found = evidence.plan, dict[str, Fault]()
    tensors = {point.name: point.tensors for point in plan.points}
    for loaded, aligned in zip(evidence.loaded, evidence.aligned, strict=True):
        for point, slots in aligned.experts.items() if loaded.arrivals else ():
            for tensor in (tensor for tensor in tensors.get(point, ()) if tensor in plan.parameters):
                number, arrival = _EXPERT_WEIGHT.search(tensor), (loaded.arrivals or {}).get(tensor)
                if number and int(number[1]) < len(slots) and (slot := _slot(arrival)) is not None:
                    rank = evidence.parallel.name_of(loaded.rank)
                    if slot != slots[int(number[1])]:
                        runs = f"expert {slots.index(slot)}" if slot in slots else "no expert"
                        problem = f"{{it}} was loaded into slot {slot} of {rank}, which the engine runs as {runs}."
                        fault = Fault(Code.MISPLACED_EXPERT, plan.parameters[tensor][0], tensor, problem, True)
                        found.setdefault(tensor, fault)
    yield from found.values()


def _slot(arrival: Arrival | None) -> int | None:
    """Return the index among a rank's stacked experts that a tensor was written to, if there is exactly one."""
    slots = {match and int(match[1]) for match in map(_SLOT.search, arrival.slices if arrival else ())}
    return slots.pop() if len(slots) == 1 else None


def gaps(evidence: Evidence) -> Iterator[Gap]:
    if not any(aligned.experts for aligned in evidence.aligned) or not evidence.replay.routings:
        reason = "difftest could not tell which experts each rank runs, or which of them the tokens reached."
        yield Gap(stage=Stage.ACTIVATIONS, reason=reason)


def unjudged(evidence: Evidence) -> str | None:
    """Return why the run says nothing of one rank's experts, or None."""
    sizes, routings = evidence.parallel, evidence.replay.routings
    held = [
        {(point, expert) for point, slots in aligned.experts.items() for expert, slot in enumerate(slots) if slot >= 0}
        for aligned in evidence.aligned
    ]
    if any(held) and not any(-1 in slots for aligned in evidence.aligned for slots in aligned.experts.values()):
        return "The engine keeps every expert on every rank, so expert parallelism was not tested."
    for rank, own in enumerate(held):
        # Tokens reach another replica's experts only if the experts are split over more ranks than a replica has.
        inputs = evidence.inputs_on(sizes.place(rank).replica)
        seen = [r for r in routings if (r.input in inputs or sizes.expert > sizes.tensor)]
        if own and seen and not own & {(routing.point, expert) for routing in seen for expert in routing.reached}:
            return f"No token reached an expert of {sizes.name_of(rank)}. Give the case more or longer inputs."
    return None
