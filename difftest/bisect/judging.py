"""Read partial traces with the judge of `difftest run`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from difftest.findings import CRASH_CODES, EngineResult, Finding, Stage, Verdict
from difftest.judge import Evidence, conclude
from difftest.trace import keys
from difftest.trace.plan import Plan

BY_VALUE = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)


def judged(evidence: Evidence, name: str = "", engine: str = "") -> EngineResult:
    """A case's `expect` plays no part: a known divergence is still one to narrow down."""
    result = EngineResult(name=name, engine=engine, verdict=Verdict.ERROR)
    conclude(evidence, result)
    return result


def by_value(finding: Finding) -> bool:
    return finding.stage in BY_VALUE and finding.severity == "error" and finding.code not in CRASH_CODES


def observed(evidence: Evidence, blocks: Collection[str] = ()) -> list[Finding]:
    """What the values show: in `blocks`, if any are given."""
    findings = filter(by_value, judged(evidence).findings)
    return [finding for finding in findings if not blocks or block_of(evidence.plan, finding.location) in blocks]


def block_of(plan: Plan, location: str | None) -> str | None:
    point = plan.point_of(location or "")
    return None if point is None else point.name if point.kind == "block" else point.block


def merged(boundaries: Evidence, closer: Evidence, blocks: Collection[str]) -> Evidence:
    """`boundaries`, with all that concerns `blocks` taken from a closer look at them."""
    plan, old, new = boundaries.plan, boundaries.replay, closer.replay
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
    misaligned = [key for key in boundaries.misaligned if not inside(key)] + [*filter(inside, closer.misaligned)]
    plan = replace(plan, left_out=[part for part in plan.left_out if not inside(part)])
    return replace(boundaries, plan=plan, replay=replay, misaligned=misaligned)
