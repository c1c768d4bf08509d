"""Judge a pooling model: its output in place of the logits, its truncation, and that an encoder sees whole prompts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from difftest.findings import Code, Finding, Gap, Severity, Stage
from difftest.judge import rule
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.processor import first_difference
from difftest.judge.series import Scored, outcome_of
from difftest.trace.plan import PlannedInput
from difftest.trace.pooling import Pooled


def judge_output(evidence: Evidence) -> Outcome:
    records = {record.input: record for record in evidence.replay.pooled}
    whole = records.keys() - _split(evidence).keys()
    pooled = (series for series in evidence.replay.series if series.side == "pooled" and series.input in whole)
    scored = [Scored(series, rule.score(series, evidence.plan.dtype)) for series in pooled]

    def describe(item: Scored, extent: str) -> dict[str, Any]:
        name = item.series.input
        extent = extent if len(item.series.error) > 1 else f'Input "{name}": it is {item.score.size}.'
        return {"code": Code.POOLED_OUTPUT, "location": item.series.point, "message": _message(records[name], extent)}

    outcome = outcome_of(evidence, Stage.LOGITS, scored, describe)
    for mismatch in [mismatch for mismatch in evidence.replay.mismatches if mismatch.side == "pooled"][:1]:
        shapes = f"The engine's has the shape {mismatch.engine}, and the reference's {mismatch.reference}."
        message, name = _message(records[mismatch.input], shapes), mismatch.input
        place: dict[str, Any] = {"stage": Stage.LOGITS, "location": mismatch.point, "input": name}
        outcome.compared += 1
        finding = Finding(code=Code.POOLED_OUTPUT, at_fault="engine", message=message, **place)
        outcome.timed.append((evidence.moment(name, 0, 1 << 30, 0), finding))
    for record in [record for record in records.values() if len(evidence.input(record.input).ids) > 1][:1]:
        if not record.prescribed:
            outcome.notes.append(f"The checkpoint leaves the output open, so it was compared with {record.expected}.")
    if errors := [record.end_to_end for record in records.values() if record.end_to_end is not None]:
        outcome.measures["pooled_error"] = float(f"{max(errors):.3g}")
        outcome.notes.append(f"End to end, the output is within {max(errors):.2g} of the reference's in float32.")
    return outcome


def _message(record: Pooled, extent: str) -> str:
    wanted = "the checkpoint asks for" if record.prescribed else "difftest expects"
    if record.found:
        return f"The engine returns {record.found}, where {wanted} {record.expected}.\n{extent}"
    return f"The pooled output differs, given the same hidden states. It should be {record.expected}.\n{extent}"


def required(evidence: Evidence, compared: int) -> str | None:
    if evidence.plan.pooling is None:
        return None
    seen = {series.input for series in evidence.replay.series if series.side == "pooled"}
    seen |= {mismatch.input for mismatch in evidence.replay.mismatches if mismatch.side == "pooled"}
    missing = [p.name for p in evidence.plan.inputs if p.name not in seen and p.name not in evidence.replay.incomplete]
    return f'The pooled output of input "{missing[0]}" was not compared.' if missing else None


def judge_whole_prompts(evidence: Evidence) -> Outcome:
    """Find a prompt that an encoder ran in parts. The replay takes the earlier part as it is, and so may agree."""
    for name, start in _split(evidence).items():
        how = "took from its prefix cache" if evidence.replay.steps[name][0].start else "ran in an earlier chunk"
        lines = [
            f'The engine {how} {start} of the tokens of input "{name}".',
            "In this model every token attends to all others. Turn off the prefix cache and chunked prefill for it.",
        ]
        finding = Finding(code=Code.SPLIT_PROMPT, at_fault="engine", stage=Stage.CACHE, message="\n".join(lines))
        return Outcome(findings=[replace(finding, input=name, quotes_input=True)])
    return Outcome()


def _split(evidence: Evidence) -> dict[str, int]:
    """Return each input that an encoder ran in parts, with the position at which its last part starts."""
    pooling, steps = evidence.plan.pooling, evidence.replay.steps
    starts = {name: taken[-1].start for name, taken in steps.items() if taken and taken[-1].start}
    return starts if pooling and not pooling.causal else {}


def judge_truncation(evidence: Evidence) -> Outcome:
    outcome, processed = Outcome(), evidence.processed
    for planned in evidence.plan.too_long:
        if (ids := processed.ids.get(planned.name)) is not None:
            outcome.compared += 1
            outcome.findings += [_truncation(planned, ids)] if ids != planned.ids and not outcome.findings else []
        elif planned.name in processed.refused and not outcome.gaps:
            reason = f'The engine refuses "{planned.name}" as too long. The reference takes {len(planned.ids)} tokens.'
            outcome.gaps.append(Gap(stage=Stage.PROCESSOR, reason=reason))
    return outcome


def _truncation(planned: PlannedInput, ids: list[int]) -> Finding:
    """An engine that cuts nothing is only warned of: its user can still cut the text, and loses none of it unasked."""
    at, limit = first_difference(ids, planned.ids), len(planned.ids)
    uncut = len(ids) > limit and (at >= limit - 2 or bool(planned.pair))
    message = f'The checkpoint cuts input "{planned.name}" to {limit} tokens, and the engine ' + (
        f"runs {len(ids)}. Such a text gets another output than from the checkpoint's own library."
        if uncut
        else f"to {len(ids)}.\nFrom position {at} it has {ids[at:][:6]}, and the reference {planned.ids[at:][:6]}."
    )
    severity: Severity = "warning" if uncut else "error"
    return Finding(code=Code.TRUNCATION, severity=severity, at_fault="engine", stage=Stage.PROCESSOR, message=message)
