"""Check that the engine ran each request in full, on the ids that it was given."""

from __future__ import annotations

import math

from difftest.findings import Code, Finding, Size, Stage
from difftest.judge import processor
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.plan import PlannedInput

_CONTEXT = 6


def judge(evidence: Evidence) -> Outcome:
    """Return one finding for each way in which requests went wrong, based on the first input that shows it."""
    by_code: dict[Code, list[PlannedInput]] = {}
    for name, code in faults(evidence).items():
        by_code.setdefault(code, []).append(evidence.input(name))
    return Outcome(findings=[_finding(evidence, code, inputs) for code, inputs in by_code.items()])


def faults(evidence: Evidence) -> dict[str, Code]:
    """Return what went wrong with each input that the engine did not run as it was sent."""
    replay = evidence.replay
    # If no request was seen at all, it may be the hooks that missed them.
    if not any(replay.fed.values()):
        return {}
    # A crash ends the requests of the last round that was seen, and of all later ones.
    last = max((_round(planned) for planned in evidence.plan.inputs if replay.fed.get(planned.name)), default=0)
    found = {}
    for planned in (p for p in evidence.plan.inputs if p.name in replay.incomplete and p.name in replay.fed):
        fed, wanted = processor.fed_ids(evidence, planned), planned.all_ids
        at = processor.first_difference(fed, wanted)
        if at < min(len(fed), len(wanted)):
            # An engine expands an image's placeholders itself, and the processor stage judges that.
            if not planned.media or processor.prompt_as_fed(evidence, planned) == planned.ids:
                found[planned.name] = Code.FED_IDS
        elif len(fed) < len(wanted) and not (evidence.capture_crashed and _round(planned) >= last):
            found[planned.name] = Code.STOPPED_EARLY if fed else Code.LOST_REQUEST
    return found


def _round(planned: PlannedInput) -> float:
    """Return when the input is sent. Those with media, and those sent beside them, follow the numbered rounds."""
    return math.inf if planned.media or planned.beside else planned.round


def _finding(evidence: Evidence, code: Code, inputs: list[PlannedInput]) -> Finding:
    planned = inputs[0]
    fed, wanted = processor.fed_ids(evidence, planned), planned.all_ids
    at = processor.first_difference(fed, wanted)
    phase, name = evidence.phase(planned.name, at), f'Input "{planned.name}"'
    lines = {
        Code.FED_IDS: [
            "The engine fed its model other ids than those of the request.",
            f"{name}, {phase}: from position {at} it has {fed[at : at + _CONTEXT]}, not {wanted[at : at + _CONTEXT]}.",
        ],
        Code.STOPPED_EARLY: [
            "The engine ended a request early, though it had no stop condition but its length.",
            f"{name}, {phase}: it ran {len(fed)} of the {len(wanted)} positions.",
        ],
        Code.LOST_REQUEST: ["The engine accepted a request and never ran it.", f"{name} reached the model in no step."],
    }[code]
    if len(inputs) > 1:
        lines.append(f"The same holds for {len(inputs) - 1} more of the {len(evidence.plan.inputs)} inputs.")
    return Finding(
        code=code,
        at_fault="engine",
        stage=Stage.ACTIVATIONS,
        phase=phase,
        input=planned.name,
        position=at,
        message="\n".join(lines),
        quotes_input=True,
        sizes=_sizes(evidence, inputs),
    )


def _sizes(evidence: Evidence, inputs: list[PlannedInput]) -> dict[str, Size]:
    """Return, for each effort, the share of its tokens that went unchecked."""
    sizes = {}
    for effort in {planned.effort for planned in inputs}:
        tokens = sum(len(planned.all_ids) for planned in evidence.plan.inputs if planned.effort == effort)
        wrong = sum(
            len(planned.all_ids) - processor.first_difference(processor.fed_ids(evidence, planned), planned.all_ids)
            for planned in inputs
            if planned.effort == effort
        )
        share = float(f"{wrong / tokens:.2g}")
        sizes[str(effort)] = Size(worst=share, rms=share, wrong=wrong, tokens=tokens)
    return sizes
