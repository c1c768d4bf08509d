"""Build and merge the results in a report, whether a case ran at once, one engine at a time, or not at all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from difftest.case import Case, Overrides
from difftest.errors import BadUsage, ExitCode
from difftest.findings import CaseResult, EngineResult, Verdict

_UNFINISHED = "The run ended before this was tested."


@dataclass(kw_only=True)
class ReportedCase(CaseResult):
    arguments: list[str] = field(default_factory=list)
    """The arguments of `difftest run` that repeat this case."""


Level = Literal["failure", "error", "warning", "note"]


@dataclass(frozen=True)
class Change:
    """One difference that the gate found between a run and its baseline."""

    level: Level
    code: str
    case: str
    engine: str
    message: str
    evidence: Sequence[str] = ()
    """The lines of the new finding that the change is about."""


@dataclass(frozen=True)
class GateOutcome:
    baseline: str
    exit_code: ExitCode
    action: Literal["weighed", "recorded", "refused"]
    """``weighed`` means compared with the baseline. The other two are the outcomes of --update."""
    changes: Sequence[Change]
    accepted: Sequence[Change] = ()
    """The divergences and crashes that are still there, and that the baseline lists."""


def untested(
    case: Case, dtype: str | None, reason: str = "", only: str | None = None, verdict: Verdict = Verdict.ERROR
) -> CaseResult:
    """Return a placeholder result. With no `reason` it is unfinished, so a killed run never looks like a pass."""
    why: dict[str, Any] = {"verdict": verdict, "reason": reason or _UNFINISHED, "unfinished": not reason}
    engines = [EngineResult(name=s.name, engine=s.engine, **why) for s in case.candidates if only in (None, s.name)]
    return CaseResult(id=case.run_id(dtype), name=case.name, model=case.model_name, dtype=dtype, engines=engines)


def reported(
    result: CaseResult, case: Case, dtype: str | None, overrides: Overrides, switches: Sequence[str] = ()
) -> ReportedCase:
    return with_arguments(named(result, case), [*overrides.arguments(case, dtype), *switches])


def named(result: CaseResult, case: Case) -> CaseResult:
    """Name the result after its case file's stem. Only the id has to distinguish two files with the same stem."""
    return replace(result, name=case.source.stem) if case.source else result


def with_arguments(result: CaseResult, arguments: Iterable[str]) -> ReportedCase:
    return replace(ReportedCase(**vars(result)), arguments=list(arguments))


def merge(parts: Sequence[CaseResult]) -> CaseResult:
    """Merge the results of one case and dtype whose engines ran separately."""
    fullest = max(parts, key=lambda part: (part.reference is not None, part.dtype is not None))
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return replace(fullest, notes=notes, engines=[engine for part in parts for engine in part.engines])


def merge_reports(reports: Sequence[tuple[Path, Sequence[CaseResult]]]) -> list[CaseResult]:
    """Merge the reports of a CI matrix into one run. A real result replaces another job's skipped one."""
    parts = [(path, replace(case, engines=[e])) for path, cases in reports for case in cases for e in case.engines]
    chosen: dict[str, dict[str, tuple[Path, CaseResult]]] = {}
    for path, part in (item for item in parts if not _skipped(item[1])):
        (engine,) = part.engines
        for name, (other_path, other) in chosen.setdefault(part.id, {}).items():
            if name == engine.name:
                raise BadUsage(f"{other_path} and {path} both hold {name} on {part.id}. Run each in one job only.")
            if part.revision and other.revision and part.revision != other.revision:
                raise BadUsage(f'{other_path} and {path} ran {part.id} at two revisions. Set "revision" in the case.')
        chosen[part.id][engine.name] = path, part
    # A skipped case never read its checkpoint's dtype, so its id has none.
    ran = {(p.id.removesuffix(f"-{p.dtype}"), name) for runs in chosen.values() for name, (_, p) in runs.items()}
    for path, part in (item for item in parts if _skipped(item[1])):
        if part.dtype or (part.id, part.engines[0].name) not in ran:
            chosen.setdefault(part.id, {}).setdefault(part.engines[0].name, (path, part))
    return [merge([part for _, part in runs.values()]) for runs in chosen.values()]


def _skipped(part: CaseResult) -> bool:
    return part.engines[0].verdict is Verdict.SKIPPED
