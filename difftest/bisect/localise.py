"""From the sites of a part that diverges to the smallest thing with a clean input and a bad output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from difftest.bisect.answer import Fault
from difftest.findings import Code, Finding
from difftest.judge import Evidence, routing, rule
from difftest.trace.plan import Plan
from difftest.trace.replay import Series
from difftest.trace.submodules import CORE_INPUTS, Intervention, Site, SiteMeasurement, SubmoduleTrace

CORE = "attention core"
_MOSTLY = 0.6
"""Of an expert's tokens must be wrong. In 16 bits, those that give it little weight stay within rounding."""


@dataclass(kw_only=True)
class Blame:
    fault: Fault
    interventions: list[Intervention] = field(default_factory=list)
    """Empty where nothing can be put into the engine."""
    starts: dict[str, int] = field(default_factory=dict)
    """Each input that shows it -> the first position that does."""
    finite: bool = True
    restates: Finding | None = None
    """The finding that `fault` only repeats, where no smaller place was found."""


def blames(evidence: Evidence, findings: list[Finding], insides: dict[str, SubmoduleTrace]) -> list[Blame]:
    """`findings`: those that the values gave, in order."""
    found: list[Blame] = []
    for location in dict.fromkeys(finding.location for finding in findings):
        here = [finding for finding in findings if finding.location == location]
        if here[0].consequence and here[0].code == Code.NOT_FINITE and not all(blame.finite for blame in found):
            continue
        inside = insides.get(location or "")
        found += (inside and _within(evidence, here, inside)) or [_as_found(evidence.plan, here[0])]
    return found


def _as_found(plan: Plan, finding: Finding) -> Blame:
    point, site = plan.point_of(finding.location or ""), None
    if point is not None and not point.tower:
        site = Site(point=point.name, module=point.name, side="out")
    elif finding.location == plan.embedding:
        first = next(point.name for point in plan.points if point.kind == "block" and not point.tower)
        site = Site(point=first, module=first, side="in")
    part = "block" if point is not None and point.kind == "block" else _short(finding.location or finding.stage)
    fault = Fault(location=finding.location, part=part, within=finding.location, evidence=finding.message.splitlines())
    starts = {finding.input: finding.position or 0} if finding.input else {}
    interventions = [Intervention(site=site)] if site and starts else []
    return Blame(
        fault=fault.seen_at(finding),
        interventions=interventions,
        starts=starts,
        finite=finding.code != Code.NOT_FINITE,
        restates=finding,
    )


def _within(evidence: Evidence, findings: list[Finding], inside: SubmoduleTrace) -> list[Blame]:
    found: dict[tuple[str | None, str], Blame] = {}
    for index, passage in enumerate(inside.passages):
        bad = [*_diverging(evidence, inside, passage)]
        if not bad:
            continue
        series, score = min(bad, key=lambda item: _moment(*item))
        position = series.positions[score.first or 0]
        unseen = _unseen_before(inside.passages[:index], series.input, position)
        location, part = name(inside, passage, unseen, flipped=any(f.code == Code.ROUTING for f in findings))
        intervention = Intervention(site=passage.site, partial=passage.partial)
        if part == "experts" and (expert := one_expert(inside, passage, evidence.plan.dtype)) is not None:
            location, part = f"{location}.{expert}", f"expert {expert}"
            intervention.positions = {
                name: [at for at, chosen in enumerate(routes) if expert in chosen]
                for name, routes in inside.routes.items()
            }
        phase = evidence.phase(series.input, position)
        lines = [f'Input "{series.input}", {phase}: from position {position} it is {score.size}.']
        lines += passage.patterns.get(series.input, [])
        if " or " in part:
            lines.append("The engine shows nothing between these, so they are one step here.")
        fault = Fault(location=location, part=part, within=passage.site.point, layer=series.layer, evidence=lines)
        fault = replace(fault, input=series.input, phase=phase, position=position)
        starts = {s.input: s.positions[its.first or 0] for s, its in bad}
        found.setdefault((location, part), Blame(fault=fault, starts=starts, finite=score.finite)).interventions.append(
            intervention
        )
        if not score.finite:  # it is kept out of the replay, so every later site shows it too
            break
    return [*found.values()]


def _moment(series: Series, score: rule.Score) -> tuple[int, int, int]:
    """Among equally early inputs, the longest says most about the error's shape."""
    return series.steps[score.first or 0], series.positions[score.first or 0], -len(series.positions)


def _diverging(
    evidence: Evidence, inside: SubmoduleTrace, passage: SiteMeasurement
) -> Iterator[tuple[Series, rule.Score]]:
    dtype, point = evidence.plan.dtype, passage.site.point
    routes_shown = any(other.site.side == "routes" and other.series for other in inside.passages)
    by_choice = passage.site.side == "routes" or (passage.site.module == point and not routes_shown)
    ties = {r.input: routing.ties(r, dtype) for r in evidence.replay.routings if r.point == point and by_choice}
    for series in passage.series:
        near = ties.get(series.input)
        score = rule.score(series, dtype, excused=near.excused if near else (), quiet=near.quiet if near else ())
        if score.first is not None:
            yield series, score


def _unseen_before(earlier: list[SiteMeasurement], input_name: str, position: int) -> list[SiteMeasurement]:
    """The sites since the last that the engine showed at this position. Fusion can differ from step to step."""
    shown = [any(s.input == input_name and position in s.positions for s in p.series) for p in earlier]
    return earlier[max((index + 1 for index, seen in enumerate(shown) if seen), default=0) :]


def name(
    inside: SubmoduleTrace, passage: SiteMeasurement, unseen: list[SiteMeasurement], *, flipped: bool = False
) -> tuple[str, str]:
    """The location and the words for all that runs between the last site that was seen and this one."""
    site, steps = passage.site, dict[str, str]()
    if site.side == "routes" or site.module == inside.router:
        return inside.router or site.point, "router"
    for item in [*unseen, passage]:
        if item is passage or site.side != "value" or item.site.side not in CORE_INPUTS:
            steps |= {_step(module): module for module in item.after} | _steps(inside, item.site)
    if inside.experts and site.module == site.point:
        if "router" in steps and flipped:
            return steps["router"], "router"
        steps = {word: module for word, module in steps.items() if word == "router"} | {"experts": inside.experts}
    if len(steps) == 1:
        ((part, location),) = steps.items()
        return location, part
    if steps:
        return site.point, " or ".join(steps)
    after = "the step before the " + CORE if site.side in CORE_INPUTS else f"the step before {_short(site.module)}"
    return site.point, _short(site.point) if site.module == site.point and site.side == "out" else after


def _steps(inside: SubmoduleTrace, site: Site) -> dict[str, str]:
    """What produces the value at a site -> where that is."""
    if site.side == "routes" or site.module == inside.router:
        return {"router": inside.router or site.point}
    if site.side == "out" and site.module != site.point:
        return {site.module.removeprefix(site.point + "."): site.module}
    if site.side == "attended":
        return {CORE: site.point}
    return {"rotary": site.point} if inside.rotary and site.side in ("query", "key") else {}


def _step(module: str) -> str:
    return "activation" if "act" in _short(module) else _short(module)


def _short(module: str) -> str:
    return module.rpartition(".")[2]


def one_expert(inside: SubmoduleTrace, passage: SiteMeasurement, dtype: str) -> int | None:
    """The expert that every wrong token goes to, if most of its tokens are wrong and no other fits as well."""
    tokens = [
        (set(inside.routes[series.input][position]), _is_wrong(series, row, dtype))
        for series in passage.series
        if series.input in inside.routes
        for row, position in enumerate(series.positions)
    ]
    wrong = [chosen for chosen, is_wrong in tokens if is_wrong]
    if not wrong or len(wrong) == len(tokens):
        return None
    shares = {e: len(wrong) / sum(e in chosen for chosen, _ in tokens) for e in set.intersection(*wrong)}
    best = [expert for expert, share in shares.items() if share == max(shares.values()) and share >= _MOSTLY]
    return best[0] if len(best) == 1 else None


def _is_wrong(series: Series, row: int, dtype: str) -> bool:
    one = {key: getattr(series, key)[row : row + 1] for key in ("positions", "steps", "error", "noise")}
    return rule.score(replace(series, **one), dtype).first is not None
