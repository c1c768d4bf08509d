"""The ledger as one HTML page with no scripts and no external resources: architectures by engines, then findings."""

from __future__ import annotations

from difftest.hunt import summary, upstream
from difftest.hunt.ledger import Ledger
from difftest.report.html import environment

FILE_NAME = "hunt.html"


def page(ledger: Ledger) -> str:
    rows = [row for row in ledger.architectures if row.verdict != "skipped"]
    bugs = sorted(ledger.findings, key=lambda bug: bug.rank)
    return (
        environment()
        .get_template("hunt.html")
        .render(
            ledger=ledger,
            lines=[*summary.coverage(rows), summary.progress(rows, len(rows)), summary.findings(bugs)],
            engines=sorted({row.engine for row in rows}, reverse=True),
            types=sorted({row.type for row in rows}),
            bugs=bugs,
            bugs_of=lambda row: [b for b in bugs if b.engine == row.engine and row.type in b.types and not b.fixed_in],
            trigger=upstream.trigger,
        )
    )
