"""A ledger in figures and sentences, for the terminal and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from difftest.hunt.ledger import Architecture, Bug
from difftest.hunt.work import HuntStage


def coverage(rows: Sequence[Architecture]) -> list[str]:
    """Return a sentence for each kind of model: how many pairs have a verdict on their numbers."""
    lines = []
    for kind in sorted({row.kind for row in rows}):
        counts = Counter(row.verdict for row in rows if row.kind == kind and row.verdict != "skipped")
        judged = counts["match"] + counts["diverged"]
        detail = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        lines += [f"{kind.capitalize()}: {judged} of {counts.total()} pairs have a verdict ({detail})."] * bool(counts)
    return lines


def progress(rows: Sequence[Architecture], pairs: int) -> str:
    finished = sum(row.stage >= len(HuntStage) for row in rows)
    tried = f"{sum(row.variations for row in rows):,} variations were tried."
    return f"{tried} " + (
        "The sweep is complete." if finished == pairs else f"{pairs - finished} pairs are not finished."
    )


def findings(bugs: Sequence[Bug]) -> str:
    open_bugs = [bug for bug in bugs if not bug.fixed_in]
    engines = [bug for bug in open_bugs if bug.at_fault == "engine"]
    silent = sum(bug.silent for bug in engines)
    others = {
        "have another or an unknown cause": len(open_bugs) - len(engines),
        "are fixed": len(bugs) - len(open_bugs),
    }
    rest = "".join(f" Findings that {what}: {count}." for what, count in others.items() if count)
    return f"Open bugs of the engines: {len(engines)} ({silent} silent, {len(engines) - silent} loud).{rest}"


def line(bug: Bug) -> str:
    more = f" and {len(bug.types) - 1} more" * (len(bug.types) > 1)
    kind = "silent" if bug.silent else "loud"
    return f"{bug.id}  {kind:6}  {bug.types[0]}{more}: {bug.trigger or 'default'}  ({bug.source})"
