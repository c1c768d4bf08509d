"""The terminal view: the table and each first divergence, and with -v, every finding, gap and figure."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.judge import closeness
from difftest.report import rollouts, wording
from difftest.report.results import GateOutcome
from difftest.report.screen import escaped
from difftest.report.stage_table import VERDICT_LOOKS, stage_table

_MAX_OTHERS, _MAX_WARNINGS, _MAX_STAGES = 3, 5, 3
_LEVEL_STYLES = {"failure": "bold red", "error": "bold yellow", "warning": "yellow"}


def case_view(result: CaseResult, *, unicode: bool = True, verbose: bool = False) -> list[Text]:
    title = [result.id.removesuffix(f"-{result.dtype}"), result.dtype]
    title.append(result.reference and f"reference: {result.reference}")
    heading = Text(escaped((" · " if unicode else " | ").join(filter(None, title))), "bold")
    engines = sorted(result.engines, key=lambda engine: engine.verdict == Verdict.MATCH)
    # In the short view, a match needs only its row of the table.
    explained = [engine for engine in engines if verbose or engine.verdict != Verdict.MATCH or engine.reason]
    footer = [*_warnings([e for e in engines if e not in explained]), *wording.case_notes(result)]
    footer += [line for engine in engines if engine not in explained for line in wording.acceptance(engine)]
    footer += [line for engine in engines if engine not in explained for line in rollouts.lines(engine, tokens=False)]
    blocks = [
        [heading, *stage_table(result.engines, unicode)],
        *(_engine_view(result, engine, engines[:index], unicode, verbose) for index, engine in enumerate(explained)),
        [
            *(Text(escaped(line)) for line in footer),
            *(Text(escaped(line), "dim") for line in ([] if verbose else _extent(result.engines))),
        ],
    ]
    return [line for block in blocks if block for line in (*block, Text())]


def _engine_view(
    result: CaseResult, engine: EngineResult, above: Sequence[EngineResult], unicode: bool, verbose: bool
) -> list[Text]:
    """Return the lines for one engine. An answer that repeats one of the engines `above` is not printed again."""
    answer = wording.answer(engine)
    same = next((other for other in above if len(answer) > 1 and wording.answer(other) == answer), None)
    lines = [Text(escaped(wording.headline(engine)), VERDICT_LOOKS[engine.verdict].style)]
    lines += _indented([f"Same as {same.name}."] if same else answer)
    lines += _indented(wording.other_findings(engine, None) if verbose else _few_others(engine, _MAX_OTHERS))
    lines += _indented(rollouts.lines(engine, tokens=True))
    notes = engine.notes if verbose else _without_figures(engine)
    lines += _indented([*([] if verbose else _end_to_end(engine)), *(f"Note: {note}" for note in notes)])
    if command := wording.bisect_command(result, engine, unicode=unicode):
        lines.append(Text(f"  Narrow it down:  {command}"))
    if engine.log and engine.verdict in (Verdict.CRASHED, Verdict.ERROR):
        lines += _indented([f"Log: {engine.log}"])
    if engine.tensors:
        lines += _indented([f"Tensors: {engine.tensors}"])
    details = [*wording.reached([engine]), *wording.gaps(engine.gaps), *wording.run_details(engine)]
    return lines + _indented(details if verbose else [], "dim")


def _few_others(engine: EngineResult, most: int) -> list[str]:
    lines = wording.finding_lines(engine)
    return lines[:most] + ([f"{len(lines) - most} more: -v lists them."] if len(lines) > most else [])


def _end_to_end(engine: EngineResult) -> list[str]:
    """Return how much a divergence changes the predictions, which the marks of the later stages do not show."""
    top1, rounding = (
        engine.measures.get(Stage.LOGITS, {}).get(side, {}).get("top1") for side in ("engine", "rounding")
    )
    if engine.first_divergence is None or top1 is None or not top1 < (rounding or 1):
        return []
    alone = f", where rounding alone gives {rounding:.1%}" if rounding and rounding < 1 else ""
    return [f"End to end, top-1 agreement with the reference is {top1:.1%}{alone}."]


def _without_figures(engine: EngineResult) -> list[str]:
    measured = engine.measures.get(Stage.LOGITS, {})
    figures = closeness.in_words(measured) if "rounding" in measured else None
    return [note for note in engine.notes if note != figures]


def _warnings(matches: Sequence[EngineResult]) -> Iterator[str]:
    """Yield the warnings of the engines that match. One that several engines share is given once."""
    names: dict[str, list[str]] = {}
    for engine in matches:
        for line in _few_others(engine, _MAX_WARNINGS):
            names.setdefault(line, []).append(engine.name)
    for line, engines in names.items():
        yield from _wrapped(f"{', '.join(engines)}: {line}")


def _extent(engines: Sequence[EngineResult]) -> Iterator[str]:
    """Yield what ran, how far it got, and what it left out."""
    for engine in engines:
        if source := wording.source_build(engine):
            yield from _wrapped(f"{engine.name} ran {source}.")
    if names := [e.name for e in engines if e.implementation == "transformers" and e.engine != "hf"]:
        yield f"{', '.join(names)} ran transformers' modules, and no native model code."
    yield from wording.reached([engine for engine in engines if engine.verdict == Verdict.MATCH] or engines)
    gaps = {(gap.stage, gap.reason) for engine in engines for gap in engine.gaps}
    stages = [stage for stage in Stage if any(stage == gap[0] for gap in gaps)]
    where = ", ".join(stages) if len(stages) <= _MAX_STAGES else f"{len(stages)} stages"
    missed = [f"{wording.counted(len(gaps), 'gap')} in {where}"] if gaps else []
    missed += ["GPU kernels"] if any(engine.device == "cpu" for engine in engines) else []
    if missed:
        yield f"Not tested: {'; '.join(missed)}. -v has the details."


def _wrapped(line: str) -> list[str]:
    return textwrap.wrap(line, wording.WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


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
