"""The part of the search that works on a saved capture, without a running engine."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from difftest.bisect import annotate, judging, localise
from difftest.bisect.answer import Answer, Details
from difftest.bisect.shrink import Cut
from difftest.errors import BadUsage
from difftest.judge import saved

_LIMITS = (
    "A saved capture has only the inputs and outputs of attention, MLP and norms. To trace their submodules, confirm a "
    "fault and get repro.yaml, run difftest bisect on the case itself."
)
_UNTRIED = "The shorter input ends at the first wrong position, which no later token can affect. It was not run."


def from_capture(folder: Path, engine: str | None) -> Answer:
    """Return the answer for the first case in which `engine` diverges, else the first untested, else the last."""
    cases = saved.load(folder)
    names = list(dict.fromkeys(result.name for case in cases for result in case.result.engines))
    if engine is None and len(names) == 1:
        (engine,) = names
    if engine not in names:
        raise BadUsage(f"--engine must name one of the setups in {folder}: {', '.join(names)}.")
    answers = [_answer(case, folder, engine) for case in cases if any(e.name == engine for e in case.result.engines)]
    diverging = (answer for answer in answers if answer.result.engines[0].first_divergence)
    untested = (answer for answer in answers if answer.result.engines[0].reason)
    return next(diverging, None) or next(untested, answers[-1])


def _answer(case: saved.SavedCase, folder: Path, name: str) -> Answer:
    traces = {key: replace(trace, expect=[]) for key, trace in case.traces.items()}
    result = saved.judge(replace(case, traces=traces), folder)
    result.engines = [engine for engine in result.engines if engine.name == name]
    details, findings = Details(over="layers"), [*filter(judging.is_value_finding, result.engines[0].findings)]
    if name not in traces or not findings:
        return Answer(result=result, details=details)
    evidence = traces[name].evidence
    blames = localise.blames(evidence, findings, {})
    details.faults = [blame.fault for blame in blames]
    for fault in details.faults:
        fault.proof = "Not confirmed: that takes a running engine."
    annotate.add_faults(result.engines[0], evidence.plan, blames)
    details.notes.append(_LIMITS)
    first = details.faults[0]
    if first.input is not None and first.position is not None and not (planned := evidence.input(first.input)).media:
        end = first.position + 1
        details.shrunk = Cut(0, min(len(planned.ids), end), end).apply(planned)
        details.notes.append(_UNTRIED)
    return Answer(result=result, details=details)
