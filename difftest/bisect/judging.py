"""Judge partial traces with the judge of `difftest run`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from difftest.findings import CRASH_CODES, EngineResult, Finding, Stage, Verdict
from difftest.judge import Evidence, conclude
from difftest.trace import keys
from difftest.trace.plan import Plan

_VALUE_STAGES = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)


def judge(evidence: Evidence, name: str = "", engine: str = "") -> EngineResult:
    """Judge `evidence`, ignoring the case's `expect`: a known divergence can still be narrowed down."""
    result = EngineResult(name=name, engine=engine, verdict=Verdict.ERROR)
    conclude(evidence, result)
    return result


def is_value_finding(finding: Finding) -> bool:
    """Return whether `finding` is an error found by comparing activations, caches or logits."""
    return finding.stage in _VALUE_STAGES and finding.severity == "error" and finding.code not in CRASH_CODES


def value_findings(evidence: Evidence, blocks: Collection[str] = ()) -> list[Finding]:
    """Return the value findings in `evidence`, restricted to `blocks` if any are given."""
    findings = filter(is_value_finding, judge(evidence).findings)
    return [finding for finding in findings if not blocks or block_of(evidence.plan, finding.location) in blocks]


def block_of(plan: Plan, location: str | None) -> str | None:
    """Return the name of the block that is or contains `location`, if there is one."""
    point = plan.point_of(location or "")
    return None if point is None else point.name if point.kind == "block" else point.block


def merged(boundaries: Evidence, detailed: Evidence, blocks: Collection[str]) -> Evidence:
    """Return `boundaries`, with everything about `blocks` taken from `detailed`, a full trace of those blocks."""
    plan, old, new = boundaries.plan, boundaries.replay, detailed.replay
    inputs = {planned.name: index for index, planned in enumerate(plan.inputs)}

    def inside(point: str) -> bool:
        return block_of(plan, keys.split(point)[0]) in blocks

    series = [s for s in old.series if not inside(s.point)] + [s for s in new.series if inside(s.point)]
    replay = replace(
        old,
        series=sorted(series, key=lambda s: (inputs[s.input], s.side not in ("in", "out"), s.order)),
        routings=[r for r in old.routings if not inside(r.point)] + [r for r in new.routings if inside(r.point)],
        mismatches=[m for m in old.mismatches if not inside(m.point)] + [m for m in new.mismatches if inside(m.point)],
        silent={p: w for p, w in old.silent.items() if not inside(p)}
        | {p: w for p, w in new.silent.items() if inside(p)},
        gaps=[*dict.fromkeys([*old.gaps, *new.gaps])],
    )
    misaligned = [key for key in boundaries.misaligned if not inside(key)] + [*filter(inside, detailed.misaligned)]
    plan = replace(plan, left_out=[part for part in plan.left_out if not inside(part)])
    unused = [part for part in boundaries.unused if not inside(part)] + [*filter(inside, detailed.unused)]
    return replace(boundaries, plan=plan, replay=replay, misaligned=misaligned, changed=None, unused=unused)
