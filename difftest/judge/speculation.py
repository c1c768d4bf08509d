"""Judge how far speculative decoding was exercised, and report the acceptance rate.

The rows of verify steps, and the caches after them, are judged by the same stages as any others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.replay import Series, StepTaken

_OUTCOMES = {"full": "accepted all its drafts", "partial": "accepted some of its drafts", "none": "accepted no draft"}
_ENOUGH_STEPS, _LEAST_SHARE = 16, 0.05
"""From this many verify steps on, a trained drafter that is right less often than this is taken to be broken."""


def judge_steps(evidence: Evidence) -> Outcome:
    """Count the verify steps by their outcome, and list a gap for each outcome that no later step followed."""
    outcome, wanted = Outcome(), evidence.speculation
    if wanted is None or not _verify_steps(evidence):
        return outcome
    counts: Counter[str] = Counter()
    for name, steps in evidence.replay.steps.items():
        counts.update(
            _outcome(step) for step in steps[:-1] if step.drafts and step.start >= len(evidence.input(name).ids)
        )
    rejected = Counter[str]()
    for series in evidence.replay.series:
        rejected[series.input] = max(rejected[series.input], series.rejected)
    figures = {name: counts[name] for name in _OUTCOMES}
    outcome.measures["speculation"] = {"method": wanted.method, **figures, "rejected_rows": rejected.total()}
    deepest = max(step.drafts for step in _verify_steps(evidence))
    for name in () if evidence.capture_crashed else _OUTCOMES:
        if not counts[name] and (name != "partial" or deepest > 1):
            outcome.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f"No verify step {_OUTCOMES[name]}."))
    return outcome


def steps_required(evidence: Evidence, compared: int) -> str | None:
    if evidence.speculation is None or _verify_steps(evidence) or not evidence.replay.steps:
        return None
    return "The setup asks for speculative decoding, and the engine verified no draft."


def judge_output(evidence: Evidence) -> Outcome:
    """Report how many of the drafter's own drafts were accepted."""
    outcome, wanted, outputs = Outcome(), evidence.speculation, evidence.outputs
    if wanted is None or outputs is None or evidence.crash is not None:
        return outcome
    if (rate := outputs.acceptance) is None:
        outcome.gaps.append(Gap(stage=Stage.OUTPUT, reason="The drafter's acceptance rate was not measured."))
        return outcome
    share, length = rate.accepted / rate.drafted, 1 + rate.accepted / rate.steps
    outcome.measures["acceptance"] = {**vars(rate), "rate": round(share, 3), "tokens_per_step": round(length, 2)}
    built = " difftest made this drafter, so that says nothing of a trained one." * wanted.built
    outcome.notes.append(
        f"Speculation by {wanted.method}: {rate.accepted} of {rate.drafted} drafts were accepted ({share:.0%}) in "
        f"greedy decoding, for {length:.2f} tokens a step.{built}"
    )
    if share < _LEAST_SHARE and rate.steps >= _ENOUGH_STEPS and wanted.method != "ngram" and not wanted.built:
        message = (
            f"{rate.accepted} of {rate.drafted} drafts were accepted, so speculation only slows this engine down.\n"
            "Check that the drafter was trained for this model."
        )
        outcome.findings.append(
            Finding(code=Code.NO_ACCEPTANCE, severity="warning", stage=Stage.OUTPUT, message=message)
        )
    return outcome


def verifier_required(evidence: Evidence, compared: int) -> str | None:
    """Forced tokens bypass the verifier, so only the output stage shows whether it accepts a wrong draft."""
    outputs = evidence.outputs
    if evidence.speculation is None or outputs is None or outputs.verify_steps or evidence.crash is not None:
        return None
    return "The engine's verifier was not checked, since the output stage saw no verify step. The gaps say why."


def in_words(evidence: Evidence, wrong: Iterable[tuple[Series, Iterable[int]]]) -> str:
    """Say how a divergence depends on speculation, given the wrong rows of each series. The text may be empty."""
    kinds = set()
    for series, rows in wrong if evidence.speculation else ():
        steps = evidence.replay.steps.get(series.input, [])
        for row in rows:
            number = series.steps[row]
            if row >= len(series.steps) - series.rejected:
                kinds.add("rejected")
            elif any(step.drafts and _outcome(step) != "full" for step in steps[:number]):
                kinds.add("after")
            else:
                kinds.add("verify" if number < len(steps) and steps[number].drafts else "plain")
    if not kinds or "plain" in kinds:
        return ""
    if "verify" in kinds:
        return "It shows only in verify steps."
    return "It shows only after a draft was rejected." if "after" in kinds else "It shows only in rejected drafts."


def _verify_steps(evidence: Evidence) -> list[StepTaken]:
    return [step for steps in evidence.replay.steps.values() for step in steps if step.drafts]


def _outcome(step: StepTaken) -> str:
    return "full" if step.tokens > step.drafts else "partial" if step.tokens > 1 else "none"
