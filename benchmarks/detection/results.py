"""The stored result of each run: one line of JSON, appended as soon as the run ends."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from difftest.findings import EngineResult, Finding, Stage, Verdict
from difftest.trace import records


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    subject: str
    """The fault's name, or the clean run's family."""
    engine: str
    dtype: str
    verdict: Verdict
    reason: str | None
    causes: list[Finding]
    """The error findings that are not consequences of an earlier one, in order."""
    top5: float | None
    gap: float | None
    layer_error: float | None
    margins: dict[str, Any]
    """Stage -> the errors of its worst passing point, as fractions of the limits."""
    paths: list[str]
    seconds: float | None

    @classmethod
    def of(cls, identity: str, subject: str, dtype: str, result: EngineResult) -> Result:
        logits = result.measures.get(Stage.LOGITS, {})
        figures = logits.get("engine", {})
        first = result.first_divergence
        return cls(
            id=identity,
            subject=subject,
            engine=result.engine,
            dtype=dtype,
            verdict=result.verdict,
            reason=result.reason,
            causes=[f for f in result.findings if f is first or (f.severity == "error" and not f.consequence)],
            top5=figures.get("top5"),
            gap=(figures.get("log_probability_gap") or {}).get("largest"),
            layer_error=logits.get("largest_layer_error"),
            margins={stage: kept["clean_margin"] for stage, kept in result.measures.items() if "clean_margin" in kept},
            paths=result.measures.get(Stage.ACTIVATIONS, {}).get("paths", []),
            seconds=result.seconds,
        )


class Results:
    """The results file, indexed by run id. If a run was repeated, the later line is used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        self.by_id = {result.id: result for result in (records.build(Result, json.loads(line)) for line in lines)}

    def add(self, result: Result) -> None:
        self.by_id[result.id] = result
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(result)) + "\n")
