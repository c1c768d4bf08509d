"""Notes that come from comparing several engines' results on one case."""

from __future__ import annotations

import math
from dataclasses import replace

from difftest.findings import CRASH_CODES, EngineResult, Finding, Stage, Verdict
from difftest.trace.rollouts import SAMPLER


def add_notes(engines: list[EngineResult]) -> None:
    _note_agreement(engines)
    _note_progress(engines)
    _note_source_of_dump(engines)


def _note_agreement(engines: list[EngineResult]) -> None:
    """Add a note if different engines diverge at the same place by the same amount: the reference may be wrong."""

    def signature(engine: EngineResult) -> tuple[object, ...] | None:
        first = engine.first_divergence
        if engine.verdict is Verdict.CRASHED or first is None or first.at_fault in ("checkpoint", "dump"):
            return None
        return first.code, first.location, first.input, first.position

    def gap(engine: EngineResult) -> float:
        return float(engine.measures.get(Stage.LOGITS, {}).get("engine", {}).get("kl", 0.0))

    for engine in engines:
        alike = [
            other.name
            for other in engines
            if other.engine != engine.engine
            and signature(engine) is not None
            and signature(other) == signature(engine)
            and math.isclose(gap(other), gap(engine), rel_tol=0.1, abs_tol=1e-9)
        ]
        if alike and (first := engine.first_divergence):
            settled = first.key is not None and first.at_fault == "engine"
            side = f"But {first.file} sides with the reference." if settled else "The reference may be the wrong side."
            engine.notes.append(
                f"{engine.name} and {', '.join(alike)} agree with each other against the reference: they differ from "
                f"it in the same place and by the same amount. {side}"
            )


def _note_source_of_dump(engines: list[EngineResult]) -> None:
    """Withdraw the blame for a dump that a diverging engine reproduces, since that engine's fault made it."""

    def causes(engine: EngineResult) -> dict[str, int] | None:
        return engine.measures.get(Stage.OUTPUT, {}).get("rollouts", {}).get("causes", {}).get(SAMPLER)

    sources = [engine.name for engine in engines if causes(engine) == {} and engine.first_divergence]
    for engine in engines if sources else ():
        message = f"The dump differs from {engine.name} and the reference. {sources[0]} reproduces it, and diverges."
        engine.findings = [
            replace(finding, at_fault="unknown", message=message) if _is_of_sampler(finding) else finding
            for finding in engine.findings
        ]


def _is_of_sampler(finding: Finding) -> bool:
    return finding.at_fault == "dump" and finding.key == SAMPLER


def _note_progress(engines: list[EngineResult]) -> None:
    """Add a note to each crashed engine that lists the engines which got further."""

    def reach(engine: EngineResult) -> int:
        crash = next((finding for finding in engine.findings if finding.code in CRASH_CODES), None)
        if crash is None:
            return 3 if engine.coverage.get(Stage.LOGITS) else 0
        return 0 if crash.stage is Stage.LOAD else 2 if crash.phase == "decode" else 1

    words = {1: "loaded", 2: "got as far as decode", 3: "ran every input"}
    for engine in (engine for engine in engines if engine.verdict is Verdict.CRASHED):
        further = [f"{other.name} {words[reach(other)]}" for other in engines if reach(other) > reach(engine)]
        if further:
            engine.notes.append(f"Got further: {'; '.join(further)}.")
