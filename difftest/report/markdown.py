"""``summary.md``. All text from a case or an engine goes in code spans or blocks, so it cannot inject markup."""

import re
from collections.abc import Iterator, Sequence

from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.report import wording
from difftest.report.results import GateOutcome
from difftest.report.screen import escaped
from difftest.report.stage_table import VERDICT_LOOKS

MAX_CHARACTERS = 200_000
"""GitHub drops a step's summary that is over 1 MiB, and a character takes up to four bytes."""
_MAX_LINE, _MAX_LINES, _MAX_COMMAND = 1000, 30, 10_000


def summary(results: Sequence[CaseResult], gate: GateOutcome | None = None) -> str:
    text = ""
    for block in _blocks(results, gate):
        if len(text) + len(block) > MAX_CHARACTERS:
            return text + "\nThe rest is in report.html.\n"
        text += block + "\n"
    return text


def _blocks(results: Sequence[CaseResult], gate: GateOutcome | None) -> Iterator[str]:
    yield f"## difftest: {wording.summary(results)}\n"
    if gate:
        yield f"**{wording.gate_headline(gate).removesuffix(gate.baseline).strip()}** {code_span(gate.baseline)}\n"
        for level, *texts in wording.gate_rows(gate):
            yield f"- **{level}** " + " ".join(map(code_span, texts))
        yield ""
    names = list(dict.fromkeys(engine.name for result in results for engine in result.engines))
    yield "| Case |" + "".join(f" {_cell(name)} |" for name in names) + "\n|---|" + "---|" * len(names)
    for result in sorted(results, key=lambda result: not any(e.verdict in wording.FAILING for e in result.engines)):
        verdicts = {e.name: f"{VERDICT_LOOKS[e.verdict].symbol} {wording.verdict(e)}" for e in result.engines}
        yield f"| {_cell(result.id)} |" + "".join(f" {verdicts.get(name, '')} |" for name in names)
    ran = (wording.tested(e) for result in results for e in result.engines if e.device)
    versions = dict.fromkeys([*ran, *(result.reference for result in results if result.reference)])
    if versions:
        yield "\nRan " + ", ".join(map(code_span, versions)) + "."
    for result in results:
        yield from (_details(result, engine) for engine in result.engines if engine.verdict is not Verdict.MATCH)
        if notes := wording.case_notes(result):
            yield f"\n{code_span(result.id)} {code_span(' '.join(notes))}"


def _details(result: CaseResult, engine: EngineResult) -> str:
    lines = [*wording.answer(engine), *wording.other_findings(engine)][:_MAX_LINES]
    lines = [escaped(line)[:_MAX_LINE] for line in lines]
    if command := wording.run_command(result):  # a command that was cut short would not work
        lines.append(f"Reproduce: {command if len(command) <= _MAX_COMMAND else 'the command is in report.html.'}")
    body = "\n".join(lines)
    return f"\n### {code_span(f'{result.id}: {wording.headline(engine)}')}\n\n{code_block(body)}"


def code_block(body: str, language: str = "text") -> str:
    fence = _fence(body, 3)
    return f"{fence}{language}\n{body}\n{fence}"


def code_span(text: str, limit: int | None = _MAX_LINE) -> str:
    text = escaped(text)[:limit]
    fence, pad = _fence(text, 1), " " if "`" in text or not text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _cell(text: str) -> str:
    """Return a code span for a table cell.

    ``|`` is written as a hex escape: it ends a cell even inside code, and renderers disagree on a backslash before an
    escaped one.
    """
    return code_span(text.replace("|", r"\x7c"))


def _fence(text: str, least: int) -> str:
    """Return at least `least` backticks, and more than any run of them in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
