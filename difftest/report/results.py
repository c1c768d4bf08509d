"""Results as a report holds them, whether a case ran whole, one engine at a time, or not at all."""

from collections.abc import Sequence
from dataclasses import replace

from difftest.case import Case, Tiny
from difftest.findings import CaseResult, EngineResult, Verdict

UNFINISHED = "The run ended before this was tested."


def untested(case: Case, dtype: str | None, reason: str = UNFINISHED, only: str | None = None) -> CaseResult:
    """Stands in from the start of a run, so that one which is cut short, even by SIGKILL, never reads as a pass."""
    engines = [
        EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR, reason=reason)
        for setup in case.candidates
        if only in (None, setup.name)
    ]
    model = f"tiny {case.model.tiny}" if isinstance(case.model, Tiny) else case.model
    case_id = f"{case.name}-{dtype}" if dtype else case.name
    return named(CaseResult(id=case_id, name=case.name, model=model, dtype=dtype, engines=engines), case)


def named(result: CaseResult, case: Case) -> CaseResult:
    """A report names a case by its file's stem. Only the id needs what tells two such files apart."""
    return replace(result, name=case.source.stem) if case.source else result


def merge(parts: Sequence[CaseResult]) -> CaseResult:
    """One case in one dtype, from runs of its engines one at a time."""
    fullest = max(parts, key=lambda part: (part.reference is not None, part.dtype is not None))
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return replace(fullest, notes=notes, engines=[engine for part in parts for engine in part.engines])
