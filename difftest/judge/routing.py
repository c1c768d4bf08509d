"""Compare MoE routing as a discrete choice, in which a near tie may go either way."""

from __future__ import annotations

from dataclasses import dataclass

from difftest.findings import IDLE_EXPERTS, Code, Finding, Gap, Stage
from difftest.judge import rule
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.trace import keys
from difftest.trace.replay import Routing, near_tie

QUANTISED_TIE = 7.0
"""For a quantised router, the largest near tie in units of a logit's noise: five deviations of a gap between two."""


@dataclass(frozen=True)
class Ties:
    """One router's flipped tokens on one input, by how they are treated."""

    excused: set[int]
    """Positions whose output is not compared, since the engine resolved a near tie differently, or may have."""
    quiet: set[int]
    """Positions where the noise pass chose different experts from the float32 pass."""
    clear: list[int]
    """The rows of flips that rounding does not explain."""


def ties(routing: Routing, dtype: str) -> Ties:
    rows, least = range(len(routing.positions)), near_tie(rule.EPSILON[dtype])
    limits = [max(least, QUANTISED_TIE * noise) for noise in routing.noise] or [least] * len(rows)
    compared = set() if routing.noise else set(routing.compared_ties)  # its routings were those within `least`
    flipped = [row for row in rows if routing.flipped is None or routing.flipped[row]]
    return Ties(
        excused={routing.positions[row] for row in flipped if routing.margin[row] <= limits[row]} - compared,
        quiet={routing.positions[row] for row in rows if routing.noise_flipped[row]},
        clear=[row for row in flipped if routing.flipped is not None and routing.margin[row] > limits[row]],
    )


def judge(evidence: Evidence) -> Outcome:
    outcome, excused, tokens = Outcome(), 0, 0
    idle: dict[str, set[int]] = {}
    flips: dict[str, list[tuple[Moment, Finding]]] = {}
    outputs = {(s.input, s.point): s for s in evidence.replay.series if s.side == "out"}
    for routing in evidence.replay.routings:
        output = outputs.get((routing.input, routing.point))
        if output is None or keys.join(routing.point, "in") in evidence.misaligned:
            continue
        found = ties(routing, evidence.plan.dtype)
        outcome.compared += routing.flipped is not None
        excused, tokens = excused + len(found.excused), tokens + len(routing.positions)
        idle[routing.point] = idle.get(routing.point, set(range(routing.experts))) - set(routing.reached)
        if routing.flipped is None and found.excused:
            which = "some near ties were" if routing.compared_ties else "every near tie was"
            reason = f"The engine's choice of experts cannot be read, so {which} left out."
            outcome.gaps.append(Gap(stage=Stage.ACTIVATIONS, location=routing.point, reason=reason))
        for row in found.clear[:1]:
            position = routing.positions[row]
            theirs, ours = routing.choices[str(position)]
            phase = evidence.phase(routing.input, position)
            message = (
                f"The router sends {len(found.clear)} of {len(routing.positions)} tokens to other experts, "
                "by a margin that rounding does not explain.\n"
                f'Input "{routing.input}", {phase}: position {position} goes to {theirs}, not {ours}.'
            )
            finding = Finding(
                code=Code.ROUTING,
                at_fault="engine",
                stage=Stage.ACTIVATIONS,
                location=routing.point,
                layer=output.layer,
                phase=phase,
                input=routing.input,
                position=position,
                message=message,
                quotes_input=True,
            )
            when = evidence.moment(routing.input, routing.steps[row], output.order, position, cache=True)
            flips.setdefault(routing.point, []).append((when, finding))
    outcome.timed = [min(found, key=lambda item: item[0]) for found in flips.values()]
    for point, experts in idle.items():
        if experts:
            listed = ", ".join(map(str, sorted(experts)[:16])) + (", ..." if len(experts) > 16 else "")
            reason = f"No token reached {len(experts)} of its experts ({listed}), so only their weights were checked."
            outcome.gaps.append(Gap(stage=Stage.ACTIVATIONS, location=point, reason=reason, code=IDLE_EXPERTS))
    if compared := sum(len(routing.compared_ties) for routing in evidence.replay.routings):
        outcome.notes.append(
            f"Routing: the engine does not show its choice of experts, so {compared} near ties were each compared with "
            "every routing that rounding allows."
        )
    if tokens:
        outcome.measures["routing"] = {"choices": tokens, "excused": excused}
        outcome.notes.append(
            f"Routing: {excused} of {tokens} choices were near ties that went the other way, and are excused."
        )
    return outcome
