"""The weights stage: check that every tensor was loaded in full and unchanged, and every parameter written."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import experts, loaders, reload
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.series import CACHES, with_effect
from difftest.judge.weight_faults import Fault, reference_name
from difftest.trace.capture import Arrival
from difftest.trace.changes import Change
from difftest.trace.plan import Plan, within

FATAL = (Code.COMPLEX_MADE_REAL, Code.MISSING_ATTRIBUTE)
"""The faults that explain a later crash."""
_LISTED_SINGLY = 4
_CACHE_KINDS = {f"cache-{kind}": kind for kind in CACHES}


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    """Return the stage's outcome, with a cause for each fault that counts.

    `observed` holds the findings of the stages that compare values, in order.
    """
    outcome, plan = Outcome(), evidence.plan
    traced = any(loaded.arrivals is not None for loaded in evidence.loaded)
    loads = evidence.loaded if traced or not loaders.compared(evidence) else evidence.usual_loaded
    ranks = [loaded.arrivals for loaded in loads if loaded.arrivals is not None]
    if not ranks or len(ranks) < len(loads):
        if evidence.ready:
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason="This loader does not take tensors by their names."))
        return outcome
    tensors = plan.parameters if plan.reference else {name: [name] for arrivals in ranks for name in arrivals}
    faults = [*_unwritten(evidence), *dict.fromkeys(loaders.faults(evidence)), *experts.faults(evidence)]
    faults += reload.faults(evidence)
    sources = Counter(parameters[0] for parameters in tensors.values())
    for tensor, parameters in tensors.items():
        outcome.compared += 1
        faults += _faults(evidence, tensor, parameters[0], ranks, whole=sources[parameters[0]] == 1)

    shown = {series.point for series in evidence.replay.series if series.side == "out"}
    groups: dict[tuple[str, str], list[tuple[Fault, list[Finding]]]] = defaultdict(list)
    unproven: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: _natural(fault.subject)):
        reaches = partial(can_explain, evidence, fault.location, shown)
        effects = [*filter(reaches, observed)]
        if fault.certain or effects:
            outcome.causes.append(_cause(plan, fault, reaches))
            groups[fault.code, re.sub(r"\d+", "*", fault.subject)].append((fault, effects))
        elif plan.reference is None:  # nothing could have shown an effect
            unproven[fault.code, fault.subject.partition(".")[0]].append(fault)
        elif fault.location is not None:
            reason = f"{fault.problem.replace('{it}', 'One of its tensors')} No input showed an effect."
            point = plan.point_of(fault.location)
            outcome.gaps.append(
                Gap(stage=Stage.WEIGHTS, location=point.name if point else fault.location, reason=reason)
            )
    for (_, pattern), members in groups.items():
        if len(members) <= _LISTED_SINGLY:
            outcome.findings += [_finding(plan, *member, "") for member in members]
        else:
            more = f"\nThe same holds for {len(members)} tensors named {pattern}."
            outcome.findings.append(_finding(plan, *next((m for m in members if m[1]), members[0]), more))
    for first, *others in unproven.values():
        more = f"\nThe same holds for {len(others)} more." if others else ""
        outcome.findings.append(replace(_finding(plan, first, [], more), severity="warning", at_fault="unknown"))
    order = {
        (finding.input, finding.layer, finding.position): index for index, finding in reversed([*enumerate(observed)])
    }
    outcome.findings.sort(key=lambda f: (f.code not in FATAL, order.get((f.input, f.layer, f.position), len(observed))))
    return outcome


def _cause(plan: Plan, fault: Fault, reaches: Callable[[Finding], bool]) -> Cause:
    point = plan.point_of(fault.location or "")
    name = (fault.location or "weights").removeprefix(f"{point.name}." if point else "")
    location = point.name if point else None
    return Cause(name=name, location=location, reaches=reaches, change=fault.change, parameter=fault.location)


def _faults(
    evidence: Evidence, tensor: str, parameter: str, ranks: list[dict[str, Arrival]], *, whole: bool
) -> Iterator[Fault]:
    """Yield the faults in how one checkpoint tensor was loaded, across all ranks.

    `whole` says that no other tensor loads into the reference's `parameter`.
    """

    def fault(code: Code, problem: str, certain: bool = True, change: Change | None = None) -> Fault:
        return Fault(code, parameter, tensor, problem, certain, change)

    plan = evidence.plan
    arrivals = [(rank, found[tensor]) for rank, found in enumerate(ranks) if tensor in found]
    used = [(rank, arrival) for rank, arrival in arrivals if arrival.parameters]
    # An engine may skip tensors that it does not need: a vision tower's last layers, or symmetric zero points.
    needed = plan.reference is not None and tensor not in plan.tower_tensors and tensor not in plan.side_tensors
    if not used:
        twins = [other for group in plan.tied.values() if tensor in group for other in group]
        if plan.reference and not any(found[other].parameters for found in ranks for other in twins if other in found):
            no_effect = parameter.endswith("bias") and any(arrival.zero for _, arrival in arrivals)
            no_effect |= tensor.endswith("g_idx") and any(arrival.ascending for _, arrival in arrivals)
            if not no_effect and (plan.modalities or tensor not in plan.tower_tensors):
                yield fault(
                    Code.SKIPPED_TENSOR,
                    "{it} is in the checkpoint and the reference uses it, but the engine skips it.",
                    needed,
                    _without(plan, parameter) if whole else None,
                )
        return
    read = sum({region: count for _, arrival in used for region, count in arrival.read.items()}.values())
    if 0 < read < used[0][1].numel:
        yield fault(
            Code.PARTLY_USED_TENSOR, f"{{it}} is used only in part: {read} of {used[0][1].numel} values.", needed
        )
    for rank, arrival in used:
        where = (arrival.slices or arrival.parameters)[0] + f" on {evidence.parallel.name_of(rank)}" * (len(ranks) > 1)
        if arrival.cast:
            yield fault(
                Code.COMPLEX_MADE_REAL if "complex" in arrival.dtype else Code.LOSSY_CAST,
                f"{{it}} is stored as {arrival.dtype}, and the engine's {where} is {arrival.cast}.",
                change=None
                if "complex" in arrival.dtype
                else Change(kind="round", target=parameter, value=arrival.cast),
            )
            return
        # The shards of a fused layer each store their own shape, and the engine keeps just one.
        if arrival.changed and not (tensor in plan.side_tensors and arrival.dtype == "int64"):
            yield fault(
                Code.CHANGED_WEIGHT,
                f"{{it}} was loaded into {where}, which no longer holds it: {arrival.changed}.",
                change=Change(kind="values", target=parameter, holder=tensor),
            )
            return


def _without(plan: Plan, parameter: str) -> Change | None:
    """Return what an engine does that has no such parameter: it adds no bias, or uses the embeddings as its head."""
    if parameter.endswith("bias"):
        return Change(kind="zero", target=parameter)
    return Change(kind="embedding", target=parameter) if parameter == f"{plan.head}.weight" else None


def _unwritten(evidence: Evidence) -> Iterator[Fault]:
    shares = {name: share for loaded in evidence.loaded for name, share in loaded.unwritten.items()}
    for name, share in shares.items():
        amount = "never written" if share == 1 else f"{share:.0%} unwritten"
        problem = f"{{it}} is {amount} by the loader, and holds whatever its memory held."
        yield Fault(Code.UNWRITTEN_PARAMETER, reference_name(evidence, name), f"The engine's {name}", problem, False)


def can_explain(evidence: Evidence, parameter: str | None, observed: set[str], finding: Finding) -> bool:
    """Return whether a fault in `parameter` can explain `finding`. `observed`: the points with a captured output."""
    if parameter is None or finding.location is None:
        return False
    plan, kinds = evidence.plan, evidence.changed.caches_reached.get(parameter) if evidence.changed else None
    if kinds is not None and finding.code in _CACHE_KINDS and _CACHE_KINDS[finding.code] not in kinds:
        return False
    if point := plan.point_of(parameter):
        return finding.location == point.name or (finding.location == point.block and point.name not in observed)
    tied = finding.location == plan.head and any(within(name, plan.embedding or "") for name in plan.tied)
    return within(parameter, finding.location) or (tied and within(parameter, plan.embedding or ""))


def _finding(plan: Plan, fault: Fault, effects: list[Finding], more: str) -> Finding:
    point = plan.point_of(fault.location or "")
    finding = Finding(
        code=fault.code,
        at_fault="engine",
        stage=Stage.WEIGHTS,
        location=fault.location,
        layer=point.layer if point else None,
        message=fault.problem.replace("{it}", fault.subject) + more,
    )
    return with_effect(finding, effects[0]) if effects else finding


def _natural(name: str) -> list[str]:
    """Return a sort key that orders layer numbers numerically."""
    return [piece.zfill(9) if piece.isdigit() else piece for piece in name.split(".")]
