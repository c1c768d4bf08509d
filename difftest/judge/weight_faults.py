"""Something wrong with one tensor, before it is known whether any input showed it."""

from __future__ import annotations

from dataclasses import dataclass

from difftest.findings import Code
from difftest.judge.evidence import Evidence
from difftest.trace.plan import within


@dataclass(frozen=True)
class Fault:
    code: Code
    location: str | None
    """The reference's name for the parameter, or for the module around it."""
    subject: str
    problem: str
    """A sentence in which ``{it}`` stands for the subject."""
    certain: bool
    """An error even if no input showed a consequence."""


def reference_name(evidence: Evidence, name: str) -> str | None:
    """For one of the engine's tensors or modules: the reference's name for it, or else for the point around it."""
    plan = evidence.plan
    arrivals = (item for loaded in evidence.usual_loaded or evidence.loaded for item in (loaded.arrivals or {}).items())
    sources = {
        target
        for tensor, arrival in arrivals
        if name in arrival.parameters
        for target in plan.parameters.get(tensor, ())
    }
    if len(sources) == 1:
        return sources.pop()
    if name.split(".")[-2:-1] == plan.head.split(".")[-1:]:
        return f"{plan.head}.{name.rpartition('.')[2]}"
    if plan.reference is None or any(name in found for found in plan.parameters.values()):
        return name
    modules = (item for aligned in evidence.aligned for item in aligned.modules.items())
    return max(((len(module), point) for point, module in modules if within(name, module)), default=(0, None))[1]
