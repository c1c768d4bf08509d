"""Write the faults that a search found into the result that `difftest run` would give."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from difftest.bisect import judging
from difftest.bisect.answer import Fault
from difftest.bisect.localise import Blame
from difftest.findings import Code, EngineResult, Finding, Gap, Stage
from difftest.trace.plan import Plan, within


def add_faults(result: EngineResult, plan: Plan, blames: list[Blame]) -> None:
    """Replace each of the result's value findings with the narrower faults that were found inside its module."""
    faults = [blame.fault for blame in blames]
    findings: list[Finding] = []
    placed: list[int] = []
    for finding in result.findings:
        if not judging.is_value_finding(finding):
            findings.append(_as_cause(finding, faults))
            continue
        matching = [index for index, fault in enumerate(faults) if _explains(plan, fault, finding)]
        if fresh := [index for index in matching if index not in placed]:
            findings += [_as_finding(finding, blames[index]) for index in fresh]
            placed += fresh
        else:
            findings.append(replace(finding, consequence=finding.consequence or bool(matching)))
    result.findings = findings


def merge_skipped_gaps(result: EngineResult, plan: Plan, examined: Collection[str]) -> None:
    """Report the blocks that were not examined as one gap, instead of one gap for each of their parts and caches."""
    skipped = {point.name for point in plan.points if point.kind == "block"} - set(examined)
    stages = (Stage.ACTIVATIONS, Stage.CACHE)
    result.gaps = [g for g in result.gaps if not (g.stage in stages and judging.block_of(plan, g.location) in skipped)]
    if skipped:
        reason = f"In {len(skipped)} blocks only the output was compared. difftest run compares their parts and caches."
        result.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))


def headline(fault: Fault) -> str:
    return f"The fault is in {place(fault)}."


def place(fault: Fault) -> str:
    if fault.location == fault.within and fault.part in ("block", (fault.location or "").rpartition(".")[2]):
        return f"{fault.location}"
    return f"{fault.within}: {fault.part}"


def _explains(plan: Plan, fault: Fault, finding: Finding) -> bool:
    return finding.location in (fault.within, *([judging.block_of(plan, fault.within)] if fault.inferred else []))


def _as_finding(finding: Finding, blame: Blame) -> Finding:
    fault = blame.fault
    if blame.restates == finding:
        return replace(finding, message=f"{finding.message}\n{fault.proof}")
    clean = "" if fault.inferred else " Given the same input, its output differs from the reference's."
    built = [f"Built by {finding.built_by}"] if finding.built_by else []
    return replace(
        finding,
        stage=Stage.ACTIVATIONS,
        code=finding.code if finding.code in (Code.NOT_FINITE, Code.ROUTING) else Code.OUTPUT,
        location=fault.location,
        input=fault.input,
        phase=fault.phase,
        position=fault.position,
        quotes_input=not fault.inferred,
        message="\n".join([headline(fault) + clean, *fault.evidence, fault.proof, *built]),
    )


def _as_cause(finding: Finding, faults: list[Fault]) -> Finding:
    """Add the fault that a wrong setting or weight causes to its finding, which stays the first divergence."""
    place = finding.location
    if finding.stage not in (Stage.SETTINGS, Stage.WEIGHTS) or place is None:
        return finding
    near = [f for f in faults if f.within and (within(place, f.within) or within(f.within, place))]
    near = [f for f in near if within(place, f.location or "")] or near
    if not near or not (fault := near[0]).location:
        return finding
    lines = [finding.message, headline(fault), *fault.evidence, fault.proof]
    narrower = len(near) == 1 and within(fault.location, place)
    return replace(finding, location=fault.location if narrower else place, message="\n".join(lines))
