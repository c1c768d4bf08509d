"""Judge the three parts of a dump's mismatch, and gather their figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import sizes
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.rollouts import figures, messages
from difftest.judge.rollouts.causes import Causes, Rule, beyond, fresh
from difftest.judge.rollouts.figures import Ratios, Side
from difftest.trace.logprob_gaps import Gaps
from difftest.trace.rollouts import SAMPLER, TRAINER, Rollout, Rollouts

_ORDER = (
    *(Code.DUMP_SHIFTED, Code.DUMP_TEMPERATURE, Code.DUMP_TRUNCATED, Code.DUMP_RETOKENISED, Code.DUMP_MASK),
    *(_UNEXPLAINED := (Code.DUMP_STALE_WEIGHTS, Code.DUMP_TOKENS)),
)


def judge(evidence: Evidence, rollouts: Rollouts, observed: list[Finding]) -> Outcome:
    scored = [rollout for rollout in rollouts.items if all(scores.engine is not None for scores in rollout.scores)]
    outcome = Outcome(compared=len(scored), gaps=_gaps(evidence, rollouts))
    if not scored:
        return outcome
    rollouts = replace(rollouts, items=scored)
    faults = [finding for finding in observed if finding.severity == "error"]
    quantised = any(aligned.kernels or aligned.quantised_caches for aligned in evidence.aligned)
    if quantised or evidence.tolerance or evidence.plan.other_weights:
        reason = "The engine is meant to differ from the reference, so that part of the rollouts' gap is only measured."
        outcome.gaps.append(Gap(stage=Stage.OUTPUT, reason=reason))
    elif not faults:  # else the captured inputs have already placed a fault
        outcome.findings += _against_reference(Rule(scored, evidence.plan.dtype))
    # An engine that quantises activations rounds far more than transformers does, and differently in each run.
    rule = Rule([*map(_rounded_as_the_engine, scored)] if quantised and not faults else scored, evidence.plan.dtype)
    causes = [Causes(rule, key) for key in (SAMPLER, TRAINER) if any(key in rollout.logged for rollout in scored)]
    in_decode = not rollouts.decoded and any(fault.phase == "decode" for fault in faults)
    for found in causes:
        for code in (code for code in _ORDER if code in found.found):
            finding = messages.finding(code, found, rollouts)
            if in_decode and found.key == SAMPLER and code in _UNEXPLAINED:
                message = "The dump differs from the engine's prefill, which the engine's fault in decode may explain."
                finding = replace(finding, at_fault="unknown", consequence=True, message=message)
            outcome.findings.append(finding)
        outcome.notes += _intended(found)
    outcome.measures["rollouts"] = _measures(rollouts, causes)
    return outcome


def _rounded_as_the_engine(rollout: Rollout) -> Rollout:
    return replace(rollout, scores=[replace(scores, rounded=fresh(scores)) for scores in rollout.scores])


def _against_reference(rule: Rule) -> list[Finding]:
    gaps = {one.name: rule.gaps(one, 0, fresh(one.scores[0])) for one in rule.rollouts}
    limits = rule.limits(lambda rollout: 0)
    if not (wrong := beyond(gaps, limits)):
        return []
    rollout = max((one for one in rule.rollouts if one.name in wrong), key=lambda one: gaps[one.name].gap.max())
    worst, mean = gaps[rollout.name], float(Gaps.joined([gaps[name] for name in wrong]).gap.mean())
    at = int(worst.at[limits.outliers(worst).argmax() if limits.outliers(worst).any() else worst.gap.argmax()])
    lines = [
        f"The engine's log-probabilities differ from the reference's in {len(wrong):,} of {len(gaps):,} rollouts.",
        f"The mean gap is {mean:.2g} and the largest {worst.gap.max():.2g}, where rounding allows for "
        f"{limits.typical:.2g} and {limits.token:.2g}.",
        "The rollouts that were compared layer by layer do not show it. To place it, run this one alone.",
    ]
    finding = Finding(
        code=Code.ROLLOUT_LOGPROBS,
        at_fault="engine",
        stage=Stage.LOGITS,
        input=rollout.name,
        position=len(rollout.prompt) + at,
        message="\n".join(lines),
        sizes=sizes.of_figure(mean),
    )
    return [finding]


def _gaps(evidence: Evidence, rollouts: Rollouts) -> list[Gap]:
    names = {rollout.name for rollout in rollouts.items}
    captured = [planned for planned in evidence.plan.inputs if planned.name in names]
    decoded = sum(len(planned.decode_ids or ()) for planned in captured)
    reasons = [rollouts.failure] if rollouts.failure else []
    if len(captured) < len(names):
        reasons.append(
            f"Of the rollouts, {len(captured)} ran layer by layer, and the others only gave log-probabilities."
        )
    if not rollouts.decoded and decoded < sum(len(rollout.completion) for rollout in rollouts.items):
        reasons.append(
            f'The rollouts were scored in prefill, and {decoded} of their tokens decoded. Effort "deep" decodes all.'
        )
    reasons.append("The rollouts' log-probabilities were computed from the engine's logits, not by its sampler.")
    return [Gap(stage=Stage.OUTPUT, reason=reason) for reason in reasons]


def _intended(causes: Causes) -> list[str]:
    if not causes.intended or causes.key != SAMPLER:
        return []
    formula = causes.formula(causes.intended[0])
    settings = " and ".join(filter(None, (f"temperature {formula.temperature:.2g}", messages.in_words(formula))))
    return [f"The dump's log-probabilities are after {settings}, as stated or as the trainer's are."]


def _measures(rollouts: Rollouts, causes: Sequence[Causes]) -> dict[str, Any]:
    items, sampler = rollouts.items, causes[0]
    intended = {rollout.name for rollout in sampler.intended}

    def expected(rollout: Rollout) -> int:
        return sampler.index(rollout) if rollout.name in intended else 0

    def trainer(rollout: Rollout) -> Sequence[float]:
        return rollout.logged[TRAINER].values if TRAINER in rollout.logged else [math.nan] * len(rollout.mask)

    sides: dict[str, Side] = {
        "dump": lambda rollout: rollout.logged[SAMPLER].values,
        "engine": lambda rollout: fresh(rollout.scores[expected(rollout)]),
        "reference": lambda rollout: rollout.scores[expected(rollout)].reference,
        "trainer": trainer,
    }
    parts = {
        "total": Ratios.of(items, sides["reference"], sides["dump"]),
        "dump_vs_engine": Ratios.of(items, sides["engine"], sides["dump"]),
        "engine_vs_reference": Ratios.of(items, sides["reference"], sides["engine"]),
        "rounding": Ratios.of(items, sides["reference"], lambda rollout: rollout.scores[expected(rollout)].rounded),
    }
    if len(causes) > 1:
        parts["dump_vs_trainer"] = Ratios.of(items, trainer, sides["dump"])
        parts["trainer_vs_reference"] = Ratios.of(items, sides["reference"], trainer)
    if any(sampler.index(rollout) != expected(rollout) for rollout in items):
        parts["unexplained"] = Ratios.of(items, lambda one: fresh(one.scores[sampler.index(one)]), sides["dump"])
    plotted = ("dump_vs_engine", "engine_vs_reference", "rounding", "trainer_vs_reference")
    return {
        "count": len(items),
        "skipped": rollouts.skipped,
        "scored_in": "decode" if rollouts.decoded else "prefill",
        "causes": {one.key: {str(code): len(group) for code, group in one.found.items()} for one in causes},
        "parts": {name: ratios.estimators() for name, ratios in parts.items()},
        "expert_flips": _flips(items, parts["rounding"]),
        "worst_tokens": figures.worst_tokens(rollouts, parts.get("dump_vs_trainer", parts["total"]), sides),
        "by_position": figures.by_position(items, {name: parts[name] for name in plotted if name in parts}),
    }


def _flips(items: Sequence[Rollout], rounding: Ratios) -> dict[str, Any] | None:
    """Return how many tokens rounding routes differently, and the k3 KL that it gives on the other tokens."""
    if not any(rollout.near_ties for rollout in items):
        return None
    flips = [set(rollout.flips) for rollout in items]
    same = [at not in flips[number] for number, at in zip(rounding.rollout, rounding.at, strict=True)]
    without = Ratios(rounding.values[same], rounding.rollout[same], rounding.at[same])
    return {"tokens": len(same) - sum(same), "k3_without": without.estimators().get("k3")}
