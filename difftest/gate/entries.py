"""Convert results to baseline entries, keeping only what is stable between identical runs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from difftest.findings import CRASH_CODES, IDLE_EXPERTS, CaseResult, Code, EngineResult, Finding, Stage
from difftest.gate.baseline import Baseline, Cause, Entry, Error


def entries_of(results: Iterable[CaseResult]) -> Baseline:
    return {(case.id, engine.name): _entry(case, engine) for case in results for engine in case.engines}


def causes_of(engine: EngineResult) -> list[tuple[Cause, Finding]]:
    """Return each cause of a result, with the finding that it stands for."""
    return [
        (_cause(finding), finding)
        for finding in engine.findings
        if finding.severity == "error" and (not finding.consequence or finding.code in CRASH_CODES)
    ]


def _entry(case: CaseResult, engine: EngineResult) -> Entry:
    counts = {str(stage): count for stage, count in engine.coverage.items()}
    counts |= _measure(engine, "profile", "extent", dict)
    counts["served"] = int(_measure(engine, Stage.LOGITS, "served", str) in ("match", "diverged"))
    # Which experts stay idle depends on near ties in the router, so that gap comes and goes.
    gaps = (gap for gap in engine.gaps if gap.location and gap.code != IDLE_EXPERTS)
    return Entry(
        verdict=engine.verdict,
        version=engine.version,
        reference=case.reference,
        model=PurePosixPath(case.model).name if case.model.startswith("/") else case.model,
        revision=case.revision,
        config=_measure(engine, "tested", "config", dict),
        effort=_measure(engine, "tested", "effort", str) or None,
        device=engine.device,
        implementation=engine.implementation,
        tolerance=case.tolerance or {},
        causes=[cause for cause, _ in causes_of(engine)],
        errors=_errors(engine),
        added_by=_measure(engine, "tested", "added_by", dict),
        coverage={name: count for name, count in counts.items() if count},
        gaps=sorted({f"{gap.stage} of {gap.location}" for gap in gaps}),
        paths=_measure(engine, "profile", "paths", list),
        margin={stage.value: margin for stage in Stage if (margin := _margin(engine, stage)) is not None},
    )


def _cause(finding: Finding) -> Cause:
    # A different exception type is a new crash. The whole message is not kept: it may hold addresses and paths.
    raised = finding.code == Code.EXCEPTION and finding.exception_type
    in_files = ": ".join(filter(None, (finding.file, finding.key)))
    on_input = None if finding.code in CRASH_CODES else finding.input and f"input {finding.input}"
    return Cause(
        stage=finding.stage,
        location=finding.location or in_files or on_input,
        code=f"{finding.code} {raised}" if raised else finding.code,
        layer=finding.layer,
        phase=finding.phase,
        position=finding.position,
        signature=finding.signature,
        effort=finding.effort,
    )


def _errors(engine: EngineResult) -> list[Error]:
    """Return the size of each finding that has one. Of two in the same place, the larger is kept."""
    errors: dict[object, Error] = {}
    # What an unwritten parameter does depends on what its memory held, which varies between runs.
    unwritten = any(finding.code == Code.UNWRITTEN_PARAMETER for finding in engine.findings)
    for finding in engine.findings:
        if finding.severity != "error" or (unwritten and finding.consequence):
            continue
        cause = _cause(finding)
        for effort, size in finding.sizes.items():
            error = Error(stage=cause.stage, location=cause.location, code=cause.code, effort=effort, **asdict(size))
            errors[error.identity] = max(error, errors.get(error.identity, error), key=lambda one: one.rms)
    return [*errors.values()]


def _margin(engine: EngineResult, stage: Stage) -> float | None:
    margin = _measure(engine, stage, "clean_margin", dict)
    shares = [share for name in ("rms", "token") if isinstance(share := margin.get(name), int | float)]
    return round(max(shares), 2) if shares and all(map(math.isfinite, shares)) else None


def _measure(engine: EngineResult, group: str, name: str, kind: type) -> Any:
    """Return ``measures[group][name]``, or an empty `kind` if the value is absent or has another type."""
    measures = engine.measures.get(group)
    found = measures.get(name) if isinstance(measures, Mapping) else None
    return found if isinstance(found, kind) else kind()
