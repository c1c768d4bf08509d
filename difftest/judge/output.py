"""The output stage: the tokens, log-probabilities, stopping and text of free-running requests."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from difftest.findings import Code, Finding, Size, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.effort import EFFORTS
from difftest.trace.sampling import WrongOutput

_LISTED = 4
_ORDER = (
    Code.SAMPLER_INPUT,
    Code.CHOSEN_TOKEN,
    Code.DISTRIBUTION,
    Code.SEED,
    Code.FED_TOKEN,
    Code.LOGPROBS,
    Code.PROMPT_LOGPROBS,
    Code.STOPPING,
    Code.FINISH_REASON,
    Code.TEXT,
    Code.STREAM,
    Code.REPLY,
)
"""The order in which a token passes through an engine."""


def judge(evidence: Evidence) -> Outcome:
    """Return one finding for each kind of fault. None is a consequence: the oracle starts from the sampler's input."""
    outputs = evidence.outputs
    if outputs is None:
        return Outcome()
    by_code: dict[str, list[WrongOutput]] = {code: [] for code in _ORDER}
    for wrong in outputs.wrong:
        by_code.setdefault(wrong.code, []).append(wrong)
    findings = [
        replace(_finding(wrong, outputs.requests), sizes=_sizes(wrong, evidence.greedy_requests))
        for wrong in by_code.values()
        if wrong
    ]
    measures = {"tokens": outputs.tokens} if outputs.requests else {}
    return Outcome(findings=findings, compared=outputs.requests, gaps=outputs.gaps, measures=measures)


def required(evidence: Evidence, compared: int) -> str | None:
    """Return why the stage falls short of what the case asks for, or None."""
    outputs = evidence.outputs
    if outputs is None or (evidence.crash and evidence.crash.during == "output"):
        return None
    if outputs.failure:
        return f"The engine's output was not checked. {outputs.failure}"
    if outputs.untested:
        return f'The "sampling" of input "{outputs.untested[0]}" was not checked. The gaps say why.'
    return None


def _sizes(wrong: list[WrongOutput], greedy: list[str]) -> dict[str, Size]:
    """Return, for each effort, how many greedy requests show a fault. Whether the others do can vary between runs."""
    counts = Counter(item.effort for item in wrong if item.request in greedy)
    return {effort: Size(worst=count, rms=count) for effort, count in counts.items()}


def _finding(wrong: list[WrongOutput], requests: int) -> Finding:
    wrong = sorted(wrong, key=lambda item: EFFORTS.index(item.effort))
    first, others = wrong[0], [f'"{item.request}"' for item in wrong[1:]]
    lines = [first.message]
    if others:
        more = f" and {len(others) - _LISTED} more" * (len(others) > _LISTED)
        lines.append(f"It shows in {len(wrong)} of {requests} requests: also {', '.join(others[:_LISTED])}{more}.")
    finding = Finding(code=first.code, at_fault="engine", stage=Stage.OUTPUT, message="\n".join(lines))
    return finding if first.effort == "quick" else replace(finding, effort=first.effort)
