"""A problem with one tensor, before it is known whether any input showed an effect."""

from __future__ import annotations

from dataclasses import dataclass

from difftest.findings import Code
from difftest.judge.evidence import Evidence
from difftest.trace.changes import Change
from difftest.trace.plan import within


@dataclass(frozen=True)
class Fault:
    code: Code
    location: str | None
    """The reference's name for the parameter, or for the module that contains it."""
    subject: str
    problem: str
    """A sentence in which ``{it}`` is the placeholder for the subject."""
    certain: bool
    """Whether this is an error even if no input showed an effect."""
    change: Change | None = None
    """How to give the reference the same fault, if that is known."""


def reference_name(evidence: Evidence, name: str) -> str | None:
    """Return the reference's name for an engine's tensor or module, or else the name of the point that contains it."""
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
