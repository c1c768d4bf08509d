"""The answer in words: the first divergence first, then what else bears on trusting it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from difftest.findings import CaseResult, EngineResult, Finding, Gap, Verdict
from difftest.report.screen import inert
from difftest.report.stage_table import VERDICT_STYLES, label, stage_table

_MAX_FINDINGS = 5
_MAX_LOCATIONS = 3
_AT_FAULT = {
    "reference": "The fault is on the reference's side.",
    "checkpoint": "The fault is in the checkpoint's files.",
}


def case_view(result: CaseResult, *, unicode: bool = True) -> list[Text]:
    title = [result.id.removesuffix(f"-{result.dtype}"), result.dtype]
    title.append(result.reference and f"reference: {result.reference}")
    blocks = [
        [Text(inert((" · " if unicode else " | ").join(filter(None, title))), "bold")],
        stage_table(result.engines, unicode),
        *(engine_view(engine) for engine in sorted(result.engines, key=lambda e: e.verdict == Verdict.MATCH)),
        _case_notes(result),
    ]
    return [line for block in blocks if block for line in (*block, Text())]


def engine_view(engine: EngineResult) -> list[Text]:
    first = engine.first_divergence
    lines = [Text(inert(_headline(engine)), VERDICT_STYLES[engine.verdict])]
    if first:
        lines += _indented([first.message, _origin(first), _AT_FAULT.get(first.at_fault)])
    if engine.reason:
        lines += _indented([f"Expected: {engine.reason}" if engine.verdict == Verdict.EXPECTED else engine.reason])
    lines += _indented(_other_findings(engine))
    if engine.log and engine.verdict in (Verdict.CRASHED, Verdict.ERROR, Verdict.DIVERGED):
        lines += _indented([f"Log: {engine.log}"])
    lines += _indented(f"Note: {note}" for note in engine.notes)
    return lines + _indented([*_gaps(engine.gaps), *_circumstances(engine)], "dim")


def summary(results: Sequence[CaseResult]) -> str:
    counts = Counter(engine.verdict for result in results for engine in result.engines)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]) or "nothing compared"


def failures(results: Sequence[CaseResult]) -> list[Text]:
    """One line for each engine that fails the run, to close a long one."""
    return [
        Text(inert(f"{result.id}: {_headline(engine)}"), VERDICT_STYLES[engine.verdict])
        for result in results
        for engine in result.engines
        if engine.verdict in (Verdict.DIVERGED, Verdict.CRASHED, Verdict.ERROR)
    ]


def _indented(texts: Iterable[str | None], style: str = "") -> list[Text]:
    lines = (line for text in texts if text for line in text.replace("\r\n", "\n").rstrip().split("\n"))
    return [Text("  " + inert(line.expandtabs(4)), style) for line in lines]


def _headline(engine: EngineResult) -> str:
    first = engine.first_divergence
    where = f" {_where(first)}" if first else ""
    outcome = {
        Verdict.MATCH: "matches",
        Verdict.EXPECTED: f"diverges as expected{where}",
        Verdict.SKIPPED: "was skipped",
        Verdict.DIVERGED: f"first diverges{where}" if first else "does not do as the case expects",
        Verdict.CRASHED: f"crashed, and first diverges{where}" if first and first.location else f"crashed{where}",
        Verdict.ERROR: "could not be tested" + (f" in full, and first diverges{where}" if first else ""),
    }
    return f"{engine.name} {outcome[engine.verdict]}"


def _where(finding: Finding) -> str:
    place = finding.location or _file_and_key(finding)
    return f"at {place}" if place else f"in the {finding.stage} stage"


def _file_and_key(finding: Finding) -> str:
    return ": ".join(filter(None, (finding.file, finding.key)))


def _origin(finding: Finding) -> str:
    parts = [
        f"Stage {finding.stage} ({finding.code})",
        finding.input and f'input "{finding.input}"',
        finding.phase,
        finding.position is not None and f"position {finding.position}",
        finding.location and _file_and_key(finding),
    ]
    return ", ".join(part for part in parts if part) + "."


def _other_findings(engine: EngineResult) -> Iterator[str]:
    others = [finding for finding in engine.findings if finding is not engine.first_divergence]
    for severity, lead in (("error", "Also"), ("warning", "Warning")):
        findings = [finding for finding in others if finding.severity == severity and not finding.consequence]
        for finding in findings[:_MAX_FINDINGS]:
            yield f"{lead} {_where(finding)}: " + finding.message.strip().partition("\n")[0]
        if len(findings) > _MAX_FINDINGS:
            yield f"{len(findings) - _MAX_FINDINGS} more of severity {severity} in report.json."
    if consequences := [finding for finding in others if finding.consequence]:
        stages = ", ".join(dict.fromkeys(finding.stage for finding in consequences))
        yield f"Consequences: {len(consequences)}, in {stages}."


def _gaps(gaps: list[Gap]) -> Iterator[str]:
    by_reason: dict[str, list[Gap]] = {}
    for gap in gaps:
        by_reason.setdefault(gap.reason, []).append(gap)
    for reason, group in by_reason.items():
        what = ", ".join(dict.fromkeys(gap.stage for gap in group))
        if locations := list(dict.fromkeys(gap.location for gap in group if gap.location)):
            more = len(locations) - _MAX_LOCATIONS
            what += f" of {', '.join(locations[:_MAX_LOCATIONS])}" + (f" and {more} more" if more > 0 else "")
        yield f"Not compared: {what}. {reason}"


def _circumstances(engine: EngineResult) -> Iterator[str]:
    if counts := [f"{stage} {count}" for stage, count in engine.coverage.items() if count]:
        yield f"Compared: {', '.join(counts)}."
    facts = [
        engine.device and f"on {engine.device}",
        engine.implementation and f"{engine.implementation} implementation",
        engine.attention_backend and f"attention by {engine.attention_backend}",
    ]
    if any(facts):
        yield f"Ran {label(engine)} {', '.join(filter(None, facts))}."
    if engine.model_class or engine.model_file:
        yield f"Built by {', '.join(filter(None, (engine.model_class, engine.model_file)))}"
    if engine.substitutes:
        yield f"Substituted: {'; '.join(engine.substitutes)}."


def _case_notes(result: CaseResult) -> list[Text]:
    notes = [f"Note: {note}" for note in result.notes]
    if result.tolerance:
        limits = ", ".join(f"{name} {limit}" for name, limit in result.tolerance.items() if limit is not None)
        notes.insert(0, f"Tolerance set by the case: {limits}.")
    return [Text(inert(line)) for note in notes for line in note.rstrip().split("\n")]
