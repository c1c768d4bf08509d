"""The terminal view: the first divergence, then other findings, gaps and details of the run."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.report import wording
from difftest.report.results import GateOutcome
from difftest.report.screen import escaped
from difftest.report.stage_table import VERDICT_LOOKS, stage_table

_LEVEL_STYLES = {"failure": "bold red", "error": "bold yellow", "warning": "yellow"}


def case_view(result: CaseResult, *, unicode: bool = True) -> list[Text]:
    title = [result.id.removesuffix(f"-{result.dtype}"), result.dtype]
    title.append(result.reference and f"reference: {result.reference}")
    engines = sorted(result.engines, key=lambda engine: engine.verdict == Verdict.MATCH)
    blocks = [
        [Text(escaped((" · " if unicode else " | ").join(filter(None, title))), "bold")],
        stage_table(result.engines, unicode),
        *(engine_view(result, engine, engines[:index]) for index, engine in enumerate(engines)),
        [Text(escaped(line)) for line in wording.case_notes(result)],
    ]
    return [line for block in blocks if block for line in (*block, Text())]


def engine_view(result: CaseResult, engine: EngineResult, above: Sequence[EngineResult] = ()) -> list[Text]:
    """Return the lines for one engine. An answer that repeats one of the engines `above` is not printed again."""
    answer = wording.answer(engine)
    same = next((other for other in above if len(answer) > 1 and wording.answer(other) == answer), None)
    lines = [Text(escaped(wording.headline(engine)), VERDICT_LOOKS[engine.verdict].style)]
    lines += _indented([f"Same as {same.name}."] if same else answer)
    lines += _indented(wording.other_findings(engine))
    if command := wording.bisect_command(result, engine):
        lines.append(Text(escaped(f"  Narrow it down:  {command}")))
    if engine.log and engine.verdict in (Verdict.CRASHED, Verdict.ERROR):
        lines += _indented([f"Log: {engine.log}"])
    if engine.tensors:
        lines += _indented([f"Tensors: {engine.tensors}"])
    lines += _indented(f"Note: {note}" for note in engine.notes)
    return lines + _indented([*wording.gaps(engine.gaps), *wording.run_details(engine)], "dim")


def failures(results: Sequence[CaseResult]) -> list[Text]:
    """Return one line for each failing engine, as a recap at the end of a long run."""
    return [
        Text(escaped(f"{result.id}: {wording.headline(engine)}"), VERDICT_LOOKS[engine.verdict].style)
        for result in results
        for engine in result.engines
        if engine.verdict in wording.FAILING and not engine.unfinished
    ]


def gate_view(gate: GateOutcome) -> list[Text]:
    lines = [Text(escaped(wording.gate_headline(gate) + "."), "bold red" if gate.exit_code else "bold green")]
    evidence = {(change.case, change.engine, change.message): change.evidence for change in gate.changes}
    for level, case, engine, message in wording.gate_rows(gate):
        if level == "accepted" and (case, engine) == (gate.accepted[0].case, gate.accepted[0].engine):
            lines.append(Text("Accepted in the baseline, and still there:", "bold"))
        lead = "" if level == "accepted" else f"{level}: "
        lines.append(Text(escaped(f"  {lead}{case}, {engine}: {message}"), _LEVEL_STYLES.get(level, "")))
        lines += _indented(f"  {line}" for line in evidence.get((case, engine, message), ()))
    return lines


def _indented(texts: Iterable[str], style: str = "") -> list[Text]:
    return [Text("  " + escaped(line), style) for text in texts for line in wording.lines_of(text)]
