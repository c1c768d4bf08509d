"""Put the stages' findings in causal order, and decide the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from difftest.case import Case, Expectation
from difftest.findings import CRASH_CODES, Code, EngineResult, Finding, Gap, Stage, Verdict
from difftest.judge import activations, consequences, expect, identity, load, paths, profile, reload, requests, weights
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.stages import Check, checks_for
from difftest.trace.effort import EFFORTS

_NOT_EXCUSED_BY_TOLERANCE = (
    Code.NOT_FINITE,
    Code.CACHE_SHAPE,
    Code.WRONG_PREFIX_HIT,
    Code.VOCABULARY,
    Code.TOLERANCE,
    Code.SERVED,
)
"""The codes that a case's `tolerance` does not excuse."""


def conclude(evidence: Evidence, result: EngineResult, expectations: Sequence[Expectation] = ()) -> None:
    """Judge the evidence and fill in `result`: what ran, the findings, coverage, gaps and verdict."""
    with activations.scored_once(evidence):
        _conclude(evidence, result, expectations)


def _conclude(evidence: Evidence, result: EngineResult, expectations: Sequence[Expectation]) -> None:
    _describe_engine(evidence, result)
    checks = checks_for(evidence)
    outcomes, observed = _compare(evidence)
    if evidence.tolerance and evidence.replay.agreements:
        kept = [(when, finding) for when, finding in observed if finding.code in _NOT_EXCUSED_BY_TOLERANCE]
        if excused := len(observed) - len(kept):
            result.notes.append(f"{excused} differences beyond rounding are left to the case's tolerance.")
        observed = kept
    outcomes |= _explain(evidence, observed)
    causes = [cause for outcome in outcomes.values() for cause in outcome.causes]
    marked, unverified = consequences.mark(evidence, observed, causes, _remaining(evidence))

    findings = [*evidence.checkpoint, *(finding for check in checks for finding in outcomes[check].findings)]
    findings = _with_crash(evidence, sorted(findings + marked, key=lambda found: found.stage is Stage.OUTPUT))
    result.gaps += unverified
    result.findings = [_with_effort(evidence, finding) for finding in reload.attributed(evidence, findings)]
    result.gaps += [*evidence.plan.gaps, *(g for ready in evidence.ready for g in ready.gaps), *evidence.replay.gaps]
    result.notes += evidence.replay.notes
    for stage in Stage:
        for outcome in (outcomes[check] for check in checks if check.stage is stage):
            result.coverage[stage] = result.coverage.get(stage, 0) + outcome.compared
            result.gaps += outcome.gaps
            result.notes += outcome.notes
            if outcome.measures:
                result.measures.setdefault(stage, {}).update(outcome.measures)
    for name, reason in () if evidence.capture_crashed else evidence.replay.incomplete.items():
        result.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f'Input "{name}" was not compared in full: {reason}.'))
    result.gaps, result.notes = [*dict.fromkeys(result.gaps)], [*dict.fromkeys(result.notes)]
    result.measures["profile"] = profile.profile(evidence)
    result.measures["tested"] = identity.tested(evidence)
    if reach := paths.reach(evidence):
        result.measures["reach"] = reach
    result.verdict, result.reason = _verdict(evidence, result)
    expect.apply(result, expectations, evidence.plan)
    # A known divergence must not hide that the rest went unchecked.
    if result.verdict is Verdict.EXPECTED and (shortfall := _shortfall(evidence, result)):
        result.verdict, result.reason = Verdict.ERROR, shortfall


def causes_with_effects(evidence: Evidence) -> tuple[list[Cause], list[Finding]]:
    """Return the wrong settings and weights of modules whose values differ, and the findings of those differences."""
    if not evidence.plan.reference or not evidence.replay.series:
        return [], []
    with activations.scored_once(evidence):
        # Nearly every run ends here, before its values are compared: no setting or weight is even in doubt.
        if not (evidence.unused or any(one.findings or one.gaps for one in _explain(evidence, []).values())):
            return [], []
        observed = _compare(evidence)[1]
        causes = [cause for outcome in _explain(evidence, observed).values() for cause in outcome.causes]
    findings = [finding for _, finding in observed]
    return [c for c in causes if any(f.location == c.location or c.reaches(f) for f in findings)], findings


def needs_full_replay(evidence: Evidence, case: Case, gated: bool = False) -> bool:
    """Return whether a divergence that the case or a gate may accept could hide another in a screened request.

    Screening compares each request's end-to-end error with that of the case's inputs, so it needs those to be right.
    """
    if not ((case.expect or gated) and evidence.replay.screened) or case.tolerance:
        return False
    with activations.scored_once(evidence):
        return any(finding.input and not evidence.input(finding.input).group for _, finding in _compare(evidence)[1])


def _compare(evidence: Evidence) -> tuple[dict[Check, Outcome], consequences.Timed]:
    """Run the checks that compare values. Return their outcomes, and their findings in the order of time."""
    outcomes = {check: check.compare(evidence) for check in checks_for(evidence) if check.compare}
    return outcomes, sorted((item for outcome in outcomes.values() for item in outcome.timed), key=lambda item: item[0])


def _explain(evidence: Evidence, observed: consequences.Timed) -> dict[Check, Outcome]:
    findings = [finding for _, finding in observed]
    return {check: check.explain(evidence, findings) for check in checks_for(evidence) if check.explain}


def _remaining(evidence: Evidence) -> consequences.Timed:
    """Return the findings of the replay with the engine's wrong settings and weights, if there was one."""
    if evidence.changed is None or not evidence.changed.reproduced:
        return []
    second = consequences.after_changes(evidence, evidence.changed)
    with activations.scored_once(second):
        return _compare(second)[1]


def _describe_engine(evidence: Evidence, result: EngineResult) -> None:
    result.version = evidence.version
    for loaded in evidence.loaded[:1]:
        result.implementation, result.model_class = loaded.implementation, loaded.model_class
        result.model_file = loaded.model_file
    for ready in evidence.ready[:1]:
        result.device, result.attention_backend = ready.device, ready.attention_backend
        result.substitutes = [*dict.fromkeys(name for rank in evidence.ready for name in rank.substitutes)]
        if ready.device == "cuda" and evidence.plan.dtype == "float32":
            result.notes.append("TF32 was turned off for this run, which a server in float32 may not do.")


def _with_crash(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """Insert the crash's finding, if there was a crash, at its place in causal order."""
    crash = evidence.crash
    if crash is None or crash.kind == "could-not-test":
        return findings
    finding = load.crash_finding(evidence, crash)
    # An engine that gets as far as the output stage has already run every input with these faults.
    causes = [earlier for earlier in findings if earlier.severity == "error" and not crash.after_capture]
    fatal = (Code.NOT_FINITE, Code.CACHE_SHAPE, *weights.FATAL) if crash.during == "run" else ()
    finding = replace(finding, consequence=any(c.stage is Stage.CHECKPOINT or c.code in fatal for c in causes))
    if finding.stage is Stage.ACTIVATIONS or finding.consequence:
        return [*findings, finding]
    stages = list(Stage)
    before = sum(stages.index(earlier.stage) <= stages.index(finding.stage) for earlier in findings)
    return [*findings[:before], finding, *findings[before:]]


def _with_effort(evidence: Evidence, finding: Finding) -> Finding:
    """Mark a finding that only a wider workload than that of `effort: quick` shows."""
    inputs = [planned for planned in evidence.plan.inputs if planned.name == finding.input]
    if inputs and finding.code in CRASH_CODES and not inputs[0].media and finding.stage is not Stage.PROCESSOR:
        inputs = [p for p in evidence.plan.inputs if p.round == inputs[0].round and not p.media]  # they ran together
    effort = min((planned.effort for planned in inputs), key=EFFORTS.index, default="quick")
    read_directly = finding.stage in (Stage.SETTINGS, Stage.WEIGHTS)
    return finding if effort == "quick" or read_directly else replace(finding, effort=effort)


def _verdict(evidence: Evidence, result: EngineResult) -> tuple[Verdict, str | None]:
    crash = evidence.crash
    if crash is not None and crash.kind != "could-not-test":
        return Verdict.CRASHED, None
    if result.first_divergence is not None:
        return Verdict.DIVERGED, None
    if shortfall := _shortfall(evidence, result):
        return Verdict.ERROR, shortfall
    return Verdict.MATCH, None


def _shortfall(evidence: Evidence, result: EngineResult) -> str | None:
    """Return why the run cannot pass even without an unexpected finding, or None if it can."""
    crash, plan = evidence.crash, evidence.plan
    if crash is not None and crash.kind == "could-not-test":
        return crash.exception + (f" ({crash.frame})" if crash.frame else "")
    if evidence.capture_crashed:
        return None
    if evidence.served is not None and evidence.served.failure and not (crash and crash == evidence.served.crash):
        return f"The served run was not compared: {evidence.served.failure}"
    if evidence.served is not None and not evidence.served.observed:
        if plan.rollouts:
            return (
                "The rollouts were not compared. That needs the engine's logits, and so an engine that difftest hooks."
            )
        return None if result.coverage.get(Stage.LOGITS) else "The engine gave no log-probabilities."
    errors = [finding for finding in result.findings if finding.severity == "error"]
    if plan.reference is None and any(finding.stage is Stage.CHECKPOINT for finding in errors):
        return None  # the files rule out a reference, and the finding says so
    if plan.reference is None and plan.peer is None:
        checked = "decode against prefill, and allocated cache shapes against expected ones"
        return f"There is no reference. {plan.no_reference} The engine was only checked against itself: {checked}."
    cut_short = {finding.input for finding in errors if finding.code == Code.PLACEHOLDERS}
    cut_short |= requests.faults(evidence).keys()
    for name, reason in evidence.replay.incomplete.items():
        if name not in cut_short:
            return f'Input "{name}" was not compared in full: {reason}.'
    unmet = (check.required(evidence, result.coverage.get(check.stage, 0)) for check in checks_for(evidence))
    return next(filter(None, unmet), None)
