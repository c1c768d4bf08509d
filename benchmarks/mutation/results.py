"""The stored results of both phases: one line of JSON for each mutant, appended as soon as its run ends."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, TypeVar

from benchmarks.detection.results import Result
from difftest.trace import records

SILENT = "silent"
OUTCOMES = (SILENT, "same", "crashed", "hung", "not applied")


@dataclass(frozen=True, kw_only=True)
class Screened:
    id: str
    """``ENGINE/FILE:LINE:COLUMN-LINE:COLUMN:OPERATOR``."""
    component: str
    model: str
    outcome: str
    changed: list[str]
    """The outputs of the workload that differ."""
    digest: str
    """A hash of the original code, which shows whether an installed engine still has it."""

    @property
    def engine(self) -> str:
        return self.id.partition("/")[0]

    @property
    def file(self) -> str:
        return self.id.partition("/")[2].partition(":")[0]

    @property
    def line(self) -> int:
        return int(self.id.split(":")[1])


@dataclass(frozen=True, kw_only=True)
class Scored:
    id: str
    """The mutant's id, or `control_id` for a run without a mutant."""
    change: str
    reached: bool
    """Whether the mutated code ran under difftest."""
    result: Result


def control_id(engine: str, model: str) -> str:
    return f"{engine}/{model}"


Entry = TypeVar("Entry", Screened, Scored)


class Log(Generic[Entry]):
    """A results file, indexed by id. If a run was repeated, the later line is used."""

    def __init__(self, path: Path, kind: type[Entry]) -> None:
        self._path = path
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        entries = (records.build(kind, json.loads(line)) for line in lines)
        self.by_id: dict[str, Entry] = {entry.id: entry for entry in entries}

    def add(self, entry: Entry) -> None:
        self.by_id[entry.id] = entry
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(entry)) + "\n")
