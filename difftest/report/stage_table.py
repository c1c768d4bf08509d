"""The table of engines by stage."""

from dataclasses import replace
from typing import NamedTuple

from rich.text import Text

from difftest.findings import CRASH_CODES, UNJUDGED, Code, EngineResult, Stage, Verdict
from difftest.report.screen import escaped
from difftest.report.wording import WIDTH, release, verdict


class Mark(NamedTuple):
    """A cell of the table."""

    symbol: str
    ascii: str
    style: str
    meaning: str

    def shown(self, unicode: bool) -> str:
        return self.symbol if unicode else self.ascii


AGREES = Mark("✓", "ok", "green", "agrees")
GIVEN_INPUT = Mark("(✓)", "(ok)", "green", "agrees, given the same input")
DIFFERS = Mark("✗", "X", "bold red", "differs")
MINOR = Mark("!", "!", "yellow", "a consequence or a warning")
MOSTLY_UNJUDGED = Mark("?", "?", "yellow", "mostly not judged")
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
    if not any(engine.coverage.get(name) for name in evidence):
        return NOTHING
    if UNJUDGED in engine.measures.get(stage, ()):
        return MOSTLY_UNJUDGED
    return GIVEN_INPUT if _follows_a_fault(engine, stage) else AGREES


def _follows_a_fault(engine: EngineResult, stage: Stage) -> bool:
    """Return whether `stage` compares values that an earlier stage's fault may have changed.

    The replay gives each module the engine's own input, so such a stage can agree while the end result is wrong.
    """
    order = list(Stage).index
    faults = (f for f in engine.findings if f.severity == "error" and f.code not in (*CRASH_CODES, Code.EXPECT_NOT_MET))
    return order(stage) >= order(Stage.ACTIVATIONS) and any(order(fault.stage) < order(stage) for fault in faults)


def _label(engine: EngineResult) -> str:
    """Name the engine without the long suffix of a source build's version. A line below the table gives its commit."""
    return release(replace(engine, version=(engine.version or "").partition("+")[0]) if engine.source else engine)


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
    labels = [Text(escaped(_label(engine))) for engine in engines]
    width = max(text.cell_len for text in labels)
    widest = width + sum(2 + len(stage) for stage in stages) + max(2 + len(verdict(engine)) for engine in engines)
    gap = "  " if widest <= WIDTH else " "
    lines = [Text(" " * width + "".join(f"{gap}{stage}" for stage in stages))]
    for engine, line, row in zip(engines, labels, rows, strict=True):
        line.align("left", width)
        for stage, cell in zip(stages, row, strict=True):
            line.append(gap + cell.shown(unicode).center(len(stage)), cell.style)
        lines.append(line.append(f"{gap}{verdict(engine)}", VERDICT_LOOKS[engine.verdict].style))
    if legend := [
        f"{cell.shown(unicode)} {cell.meaning}"
        for cell in (GIVEN_INPUT, MINOR, MOSTLY_UNJUDGED, NOTHING)
        if cell in used
    ]:
        lines.append(Text("   ".join(legend), "dim"))
        lines[-1].pad_left(max(0, min(width + len(gap), WIDTH - lines[-1].cell_len)))
    return lines
