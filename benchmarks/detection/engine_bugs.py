"""Alarms on clean runs that were traced to the engine's source. Any other alarm on a clean run counts as false."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.detection.results import Result


@dataclass(frozen=True)
class EngineBug:
    engine: str
    families: tuple[str, ...]
    code: str
    location: str
    """A glob."""
    evidence: str


BUGS: tuple[EngineBug, ...] = ()


def bug_behind(result: Result) -> EngineBug | None:
    """It has to account for every cause, so that a false alarm cannot hide behind it."""
    for bug in BUGS:
        if (
            result.causes
            and result.engine == bug.engine
            and result.subject in bug.families
            and all(
                cause.code == bug.code and fnmatchcase(cause.location or "", bug.location) for cause in result.causes
            )
        ):
            return bug
    return None
