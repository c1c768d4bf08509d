"""A ledger in figures and sentences, for the terminal and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from difftest.hunt import upstream
from difftest.hunt.book import Book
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
    left = pairs - sum(row.stage >= len(HuntStage) for row in rows)
    unsure = sum(len(row.tried.get(result, ())) for row in rows for result in ("masked", "untested"))
    tried = (
        f"{sum(row.variations for row in rows):,} variations were tried"
        + f", and {unsure:,} of them gave no answer" * bool(unsure)
    )
    return f"{tried}. " + (f"{left} pairs are not finished." if left else "The sweep is complete.")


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


def report(book: Book, rows: Sequence[Architecture], pairs: int, named: Collection[str]) -> Iterator[str]:
    """Yield the lines that end a hunt. `rows` are those of its `pairs` that have begun."""
    for label, ids in (("New", book.new), ("Fixed", book.fixed)):
        yield from (f"{label}: {line(bug)}" for bug in book.ledger.findings if bug.id in ids)
    lost = book.lost
    for row in book.ledger.architectures:
        if row in lost or (row.type in named and not row.is_judged):
            yield f"{row.type}: {row.engine}: {'now ' * (row in lost)}{row.verdict}. {row.reason}"
    if pairs and not rows:
        yield "No pair was tested. Importing the engines takes about 20 s of --budget."
    yield from (*coverage(rows), progress(rows, pairs), findings(book.ledger.findings))


def line(bug: Bug) -> str:
    more = f" and {len(bug.types) - 1} more" * (len(bug.types) > 1)
    kind = "silent" if bug.silent else "loud"
    return f"{bug.id}  {kind:6}  {bug.types[0]}{more}: {bug.trigger or upstream.trigger(bug)}  ({bug.source})"
