"""The logits stage: compare values over the full vocabulary, and apply the case's `tolerance` to the distributions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from difftest.findings import Code, Finding, Stage
from difftest.judge import closeness, rule, sizes
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.judge.series import Scored, outcome_of

_AT_THE_END = Moment(1 << 30, 0, False, 0, True, 0)
_SUBJECTS = {"logits": "The logits", "sampled": "The logits that the sampler is given"}
_RANKED = 5
_DECODE_KL, _DECODE_TOP1 = 3.0, 0.5


def judge(evidence: Evidence) -> Outcome:
    scored = [Scored(s, rule.score(s, evidence.plan.dtype)) for s in evidence.replay.series if s.side in _SUBJECTS]
    outcome = outcome_of(evidence, Stage.LOGITS, scored, _describe)
    # The sampled rows are a subset of the same logits, so only the earlier finding is kept, with the larger error.
    kept: dict[str, tuple[Moment, Finding]] = {}
    for when, finding in sorted(outcome.timed, key=lambda item: item[0]):
        first, earlier = kept.get(finding.code, (when, finding))
        kept[finding.code] = first, replace(earlier, sizes=sizes.larger(earlier.sizes, finding.sizes))
    outcome.timed = [*kept.values()]
    for mismatch in [mismatch for mismatch in evidence.replay.mismatches if mismatch.side == "logits"][:1]:
        message = f"The engine gives {mismatch.engine} logits a token, and the reference {mismatch.reference}."
        outcome.timed.append((_AT_THE_END, _finding(evidence, Code.VOCABULARY, message)))
    if evidence.replay.agreements:
        _compare_distributions(evidence, outcome)
    return outcome


def _describe(item: Scored, extent: str) -> dict[str, Any]:
    message = f"{_SUBJECTS[item.series.side]} differ, though the head was given the same input.\n{extent}"
    return {"code": Code.LOGITS, "location": item.series.point, "message": message}


def _finding(evidence: Evidence, code: Code, message: str) -> Finding:
    return Finding(code=code, at_fault="engine", stage=Stage.LOGITS, location=evidence.plan.head, message=message)


def _compare_distributions(evidence: Evidence, outcome: Outcome) -> None:
    """Record the end-to-end figures in `outcome`, and add a finding if they exceed the case's tolerance."""
    measured, tolerance, ranking = closeness.figures(evidence), evidence.tolerance, _ranking(evidence)
    kl, top1 = measured["engine"]["kl"], measured["engine"]["top1"]
    outcome.measures |= measured
    outcome.notes.append(closeness.in_words(measured))
    worst = "Largest errors: " + ", ".join(f"{name} {error:.2g}" for name, error in ranking[:_RANKED]) + "."
    if tolerance or evidence.plan.other_weights:
        outcome.measures["ranking"] = [{"location": name, "error": error} for name, error in ranking]
        outcome.notes.append(worst)
    beyond = []
    if tolerance and tolerance.kl is not None and not kl <= tolerance.kl:
        beyond.append(f"Mean KL is {kl:.3g}, and the case allows {tolerance.kl:g}.")
    if tolerance and tolerance.top1 is not None and not top1 >= tolerance.top1:
        beyond.append(f"Top-1 agreement is {top1:.1%}, and the case asks for {tolerance.top1:.1%}.")
    # Decode has few rows, which a long prompt would dilute. Few rows are also noisy, so the limits are wider.
    if tolerance and (decode := closeness.in_decode(evidence)):
        if tolerance.kl is not None and not decode[0] <= _DECODE_KL * tolerance.kl:
            beyond.append(f"In decode alone, mean KL is {decode[0]:.3g}.")
        if tolerance.top1 is not None and not decode[1] >= tolerance.top1 * _DECODE_TOP1:
            beyond.append(f"In decode alone, top-1 agreement is {decode[1]:.1%}.")
    if beyond:
        finding = _finding(evidence, Code.TOLERANCE, "\n".join([*beyond, worst]))
        outcome.timed.append((_AT_THE_END, replace(finding, at_fault="unknown", sizes=sizes.of_figure(kl))))


def _ranking(evidence: Evidence) -> list[tuple[str, float]]:
    """Return each module's error given the same input, largest first."""
    errors: dict[str, list[Sequence[float]]] = defaultdict(list)
    parts = {point.name for point in evidence.plan.points if point.kind == "part"}
    for series in evidence.replay.series:
        if (
            series.side == "out" and series.point in parts and series.key not in evidence.misaligned
        ) or series.side == "logits":
            errors[series.point].append(series.error)
    ranked = ((name, rule.rms([*chain(*inputs)])) for name, inputs in errors.items())
    return sorted(ranked, key=lambda item: -item[1])
