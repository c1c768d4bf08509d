"""Find the smallest operation inside a diverging part that has a correct input and a wrong output."""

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
_MIN_WRONG_SHARE = 0.6
"""The share of a faulty expert's tokens that must be wrong. In 16 bits, tokens with a low routing weight can pass."""


@dataclass(kw_only=True)
class Blame:
    """A fault, with what is needed to confirm it and to shrink its input."""

    fault: Fault
    interventions: list[Intervention] = field(default_factory=list)
    """The replacements that should remove the fault. Empty where the engine's value cannot be replaced."""
    starts: dict[str, int] = field(default_factory=dict)
    """Input that shows the fault -> the first wrong position."""
    finite: bool = True
    restates: Finding | None = None
    """The finding that `fault` merely repeats, if it could not be narrowed down."""

    @property
    def place(self) -> tuple[str | None, str]:
        return self.fault.location, self.fault.part


def blames(evidence: Evidence, findings: list[Finding], traces: dict[str, SubmoduleTrace]) -> list[Blame]:
    """Return the faults behind the value findings `findings`, in their order, narrowed down with `traces`."""
    found: list[Blame] = []
    for location in dict.fromkeys(finding.location for finding in findings):
        here = [finding for finding in findings if finding.location == location]
        if here[0].consequence and here[0].code == Code.NOT_FINITE and not all(blame.finite for blame in found):
            continue
        trace = traces.get(location or "")
        found += (trace and _within(evidence, here, trace)) or [_as_found(evidence.plan, here[0])]
    return found


def _as_found(plan: Plan, finding: Finding) -> Blame:
    """Return the fault for a finding that cannot be narrowed down."""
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


def _within(evidence: Evidence, findings: list[Finding], trace: SubmoduleTrace) -> list[Blame]:
    """Return a fault for each diverging operation inside one part."""
    found: dict[tuple[str | None, str], Blame] = {}
    for index, measured in enumerate(trace.measurements):
        bad = [*_diverging(evidence, trace, measured)]
        if not bad:
            continue
        series, score = min(bad, key=lambda item: _earliest(*item))
        position = series.positions[score.first or 0]
        unseen = _unseen_before(trace.measurements[:index], series.input, position)
        location, part = name(trace, measured, unseen, flipped=any(f.code == Code.ROUTING for f in findings))
        intervention = Intervention(site=measured.site, partial=measured.partial)
        if part == "experts" and (expert := one_expert(trace, measured, evidence.plan.dtype)) is not None:
            location, part = f"{location}.{expert}", f"expert {expert}"
            intervention.positions = {
                name: [at for at, chosen in enumerate(routes) if expert in chosen]
                for name, routes in trace.routes.items()
            }
        phase = evidence.phase(series.input, position)
        lines = [f'Input "{series.input}", {phase}: from position {position} it is {score.size}.']
        lines += measured.patterns.get(series.input, [])
        if " or " in part:
            lines.append("The engine exposes no tensor between these operations, so they cannot be told apart.")
        elif location in measured.hidden:
            lines.append(f"The engine showed no output of {part}. It is fused, skipped or replaced by another module.")
        fault = Fault(location=location, part=part, within=measured.site.point, layer=series.layer, evidence=lines)
        fault = replace(fault, input=series.input, phase=phase, position=position)
        starts = {s.input: s.positions[scored.first or 0] for s, scored in bad}
        found.setdefault((location, part), Blame(fault=fault, starts=starts, finite=score.finite)).interventions.append(
            intervention
        )
        if not score.finite:  # the replay does not inject non-finite values, so every later site differs too
            break
    return [*found.values()]


def _earliest(series: Series, score: rule.Score) -> tuple[int, int, int]:
    """Return a sort key: earliest divergence first, then longest input, which shows the error's pattern best."""
    return series.steps[score.first or 0], series.positions[score.first or 0], -len(series.positions)


def _diverging(
    evidence: Evidence, trace: SubmoduleTrace, measured: SiteMeasurement
) -> Iterator[tuple[Series, rule.Score]]:
    dtype, point = evidence.plan.dtype, measured.site.point
    routes_shown = any(other.site.side == "routes" and other.series for other in trace.measurements)
    by_choice = measured.site.side == "routes" or (measured.site.module == point and not routes_shown)
    ties = {r.input: routing.ties(r, dtype) for r in evidence.replay.routings if r.point == point and by_choice}
    for series in measured.series:
        near = ties.get(series.input)
        score = rule.score(series, dtype, excused=near.excused if near else (), quiet=near.quiet if near else ())
        if score.first is not None:
            yield series, score


def _unseen_before(earlier: list[SiteMeasurement], input_name: str, position: int) -> list[SiteMeasurement]:
    """Return the sites after the last one that the engine exposed at this position. Fusion can vary by step."""
    shown = [any(s.input == input_name and position in s.positions for s in p.series) for p in earlier]
    return earlier[max((index + 1 for index, seen in enumerate(shown) if seen), default=0) :]


def name(
    trace: SubmoduleTrace, measured: SiteMeasurement, unseen: list[SiteMeasurement], *, flipped: bool = False
) -> tuple[str, str]:
    """Return the location and the name of the operations between the last exposed site and this one."""
    site, steps = measured.site, dict[str, str]()
    if site.side == "routes" or site.module == trace.router:
        return trace.router or site.point, "router"
    for item in [*unseen, measured]:
        if item is measured or site.side != "value" or item.site.side not in CORE_INPUTS:
            steps |= {_step(module): module for module in item.after} | _steps(trace, item.site)
    if measured.hidden:
        steps = _before_the_core(trace, measured)
    if trace.experts and site.module == site.point:
        if "router" in steps and flipped:
            return steps["router"], "router"
        steps = {word: module for word, module in steps.items() if word == "router"} | {"experts": trace.experts}
    if len(steps) == 1:
        ((part, location),) = steps.items()
        return location, part
    if steps:
        return site.point, " or ".join(steps)
    after = "the step before the " + CORE if site.side in CORE_INPUTS else f"the step before {_short(site.module)}"
    return site.point, _short(site.point) if site.module == site.point and site.side == "out" else after


def _before_the_core(trace: SubmoduleTrace, measured: SiteMeasurement) -> dict[str, str]:
    """Return the operations that can have made a wrong query, key or value, if the engine hid or skipped some.

    A rotation keeps each head's length, and does nothing at position 0. That tells it from a norm or a projection.
    """
    hidden = {module.removeprefix(measured.site.point + "."): module for module in measured.hidden}
    rotary = _steps(trace, measured.site)
    if rotary and measured.keeps_lengths:
        return rotary
    return hidden if measured.wrong_unrotated else hidden | rotary


def _steps(trace: SubmoduleTrace, site: Site) -> dict[str, str]:
    """Map the name of the operation that produces a site's value to its module."""
    if site.side == "routes" or site.module == trace.router:
        return {"router": trace.router or site.point}
    if site.side == "out" and site.module != site.point:
        return {site.module.removeprefix(site.point + "."): site.module}
    if site.side == "attended":
        return {CORE: site.point}
    return {"rotary": site.point} if trace.rotary and site.side in ("query", "key") else {}


def _step(module: str) -> str:
    return "activation" if "act" in _short(module) else _short(module)


def _short(module: str) -> str:
    return module.rpartition(".")[2]


def one_expert(trace: SubmoduleTrace, measured: SiteMeasurement, dtype: str) -> int | None:
    """Return the expert that all wrong tokens were routed to, if most of its tokens are wrong and no other ties."""
    tokens = [
        (set(trace.routes[series.input][position]), _is_wrong(series, row, dtype))
        for series in measured.series
        if series.input in trace.routes
        for row, position in enumerate(series.positions)
    ]
    wrong = [chosen for chosen, is_wrong in tokens if is_wrong]
    if not wrong or len(wrong) == len(tokens):
        return None
    shares = {e: len(wrong) / sum(e in chosen for chosen, _ in tokens) for e in set.intersection(*wrong)}
    best = [expert for expert, share in shares.items() if share == max(shares.values()) and share >= _MIN_WRONG_SHARE]
    return best[0] if len(best) == 1 else None


def _is_wrong(series: Series, row: int, dtype: str) -> bool:
    one = {key: getattr(series, key)[row : row + 1] for key in ("positions", "steps", "error", "noise")}
    return rule.score(replace(series, **one), dtype).first is not None
