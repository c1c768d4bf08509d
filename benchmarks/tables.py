"""``python -m benchmarks.tables``: write the docs' tables of models and known divergences from reports/ledger.json."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from difftest.hunt import ledger, summary
from difftest.hunt.ledger import Architecture, Bug, Ledger

ROOT = Path(__file__).parents[1]
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_MOST_TYPES, _LONGEST_REASON = 3, 110


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    published = ledger.read(ROOT / "reports" / "ledger.json")

    def fill(found: re.Match[str]) -> str:
        return found[1] + "\n".join(_PARTS[found[2]](published)) + "\n" + found[3]

    paths = [ROOT / "docs" / name for name in ("models.md", "known-divergences.md")]
    return {path: _GENERATED.sub(fill, path.read_text(encoding="utf-8")) for path in paths}


def _table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _coverage(published: Ledger) -> Iterator[str]:
    rows = [row for row in published.architectures if row.verdict != "skipped"]
    yield from (f"- {line}" for line in (*summary.coverage(rows), summary.progress(rows, len(rows))))


def _count(published: Ledger) -> Iterator[str]:
    open_bugs = [bug for bug in published.findings if bug.at_fault == "engine" and not bug.fixed_in]
    repeats = sum("same_as" in (bug.model_extra or {}) for bug in open_bugs)
    yield summary.findings(published.findings)
    yield f"{repeats} of the open bugs share a fix with another, so {len(open_bugs) - repeats} are distinct."


def _models(published: Ledger) -> Iterator[str]:
    """List the types that match in one paragraph for each set of engines, and the others in a table."""
    matching, others = defaultdict(list), []
    for name in sorted({row.type for row in published.architectures}):
        rows = [published.row(name, engine) for engine in _ENGINES]
        rows = [row if row and row.verdict != "skipped" else None for row in rows]
        if all(row is None or (row.verdict == "match" and not row.reason) for row in rows):
            matching[" and ".join(_ENGINES[row.engine] for row in rows if row)].append(f"`{name}`")
        else:
            others.append([f"`{name}`", *map(_cell, rows)])
    for engines, names in sorted(matching.items(), key=lambda item: -len(item[1])):
        yield from (f"**Match on {engines}:** {', '.join(names)}.", "")
    yield from _table(["Type", *_ENGINES.values()], others)


def _cell(row: Architecture | None) -> str:
    if row is None:
        return ""
    reason = (row.reason or "").replace("`", "'")
    cut = reason[:_LONGEST_REASON] + "..." * (len(reason) > _LONGEST_REASON)
    return row.verdict + (f": `{cut}`" if reason else "")


def _findings(wanted: Iterable[Bug]) -> Iterator[str]:
    def row(bug: Bug) -> list[str]:
        types = ", ".join(bug.types[:_MOST_TYPES]) + f" and {len(bug.types) - _MOST_TYPES} more" * (
            len(bug.types) > _MOST_TYPES
        )
        trigger = f"{bug.trigger}" + " (default)" * bug.default
        cause = bug.cause or "`" + bug.message.partition("\n")[0][:_LONGEST_REASON].replace("`", "'") + "`"
        return [f"[{bug.id}](../reports/{bug.report})", types, trigger, cause]

    yield from _table(["Finding", "Types", "Trigger", "Cause"], (row(bug) for bug in wanted if not bug.fixed_in))


_PARTS = {
    "coverage": _coverage,
    "models": _models,
    "count": _count,
    "silent": lambda p: _findings(bug for bug in p.findings if bug.at_fault == "engine" and bug.silent),
    "loud": lambda p: _findings(bug for bug in p.findings if bug.at_fault == "engine" and not bug.silent),
    "others": lambda p: _findings(bug for bug in p.findings if bug.at_fault != "engine"),
}

if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
