"""The table of engines by stage."""

from typing import NamedTuple

from rich.text import Text

from difftest.findings import EngineResult, Stage, Verdict
from difftest.report.screen import escaped
from difftest.report.wording import release, verdict


class Mark(NamedTuple):
    """A cell of the table."""

    symbol: str
    ascii: str
    style: str
    meaning: str

    def shown(self, unicode: bool) -> str:
        return self.symbol if unicode else self.ascii


AGREES = Mark("✓", "ok", "green", "agrees")
DIFFERS = Mark("✗", "X", "bold red", "differs")
MINOR = Mark("!", "!", "yellow", "a consequence or a warning")
NOTHING = Mark("·", ".", "dim", "nothing compared")


class Look(NamedTuple):
    """The symbol and Rich style of a verdict."""

    symbol: str
    style: str


VERDICT_LOOKS = {
    Verdict.MATCH: Look("✓", "green"),
    Verdict.EXPECTED: Look("≈", "yellow"),
    Verdict.SKIPPED: Look("○", "dim"),
    Verdict.DIVERGED: Look("✗", "bold red"),
    Verdict.CRASHED: Look("✗", "bold red"),
    Verdict.ERROR: Look("?", "bold yellow"),
}

_NEED_A_LOADED_MODEL = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)


def mark(engine: EngineResult, stage: Stage) -> Mark:
    findings = [finding for finding in engine.findings if finding.stage == stage]
    if any(f.severity == "error" and (not f.consequence or f is engine.first_divergence) for f in findings):
        return DIFFERS
    if findings:
        return MINOR
    evidence = (stage, *_NEED_A_LOADED_MODEL) if stage == Stage.LOAD else (stage,)
    return AGREES if any(engine.coverage.get(name) for name in evidence) else NOTHING


def stage_table(engines: list[EngineResult], unicode: bool) -> list[Text]:
    """Return the table's lines, or none if nothing was compared. The checkpoint column appears only with findings."""
    stages = [
        stage
        for stage in Stage
        if stage != Stage.CHECKPOINT or any(mark(engine, stage) in (DIFFERS, MINOR) for engine in engines)
    ]
    rows = [[mark(engine, stage) for stage in stages] for engine in engines]
    used = {cell for row in rows for cell in row}
    if used <= {NOTHING}:
        return []
    labels = [Text(escaped(release(engine))) for engine in engines]
    width = max(text.cell_len for text in labels)
    lines = [Text(" " * width + "".join(f"  {stage}" for stage in stages))]
    for engine, line, row in zip(engines, labels, rows, strict=True):
        line.align("left", width)
        for stage, cell in zip(stages, row, strict=True):
            line.append("  " + cell.shown(unicode).center(len(stage)), cell.style)
        lines.append(line.append(f"  {verdict(engine)}", VERDICT_LOOKS[engine.verdict].style))
    if legend := [f"{cell.shown(unicode)} {cell.meaning}" for cell in (MINOR, NOTHING) if cell in used]:
        lines.append(Text(" " * (width + 2) + "   ".join(legend), "dim"))
    return lines
