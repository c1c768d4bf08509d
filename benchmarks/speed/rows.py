"""The rows of the results table. Each benchmark part is a module with ``measure(work: Path) -> Iterator[Row]``."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Row:
    work: str
    figure: float
    against: str
    """A description of what `baseline` measures."""
    baseline: float
    unit: str
    limit: float
    """The target: `figure` is at most this many times `baseline`."""
    detail: str = ""

    @property
    def met(self) -> bool:
        return self.figure <= self.limit * self.baseline


def table(rows: Iterable[Row]) -> str:
    lines = ["| Work | difftest | Against | Ratio | Target | Met | Detail |", "|---|---|---|---|---|---|---|"]
    for row in rows:
        ratio = f"{row.figure / row.baseline:.3g}" if row.baseline else "-"
        figure, baseline = (f"{round(value, 2):.4g} {row.unit}" for value in (row.figure, row.baseline))
        cells = [row.work, figure, f"{baseline}, {row.against}", ratio, f"{row.limit:g}", "yes" if row.met else "no"]
        lines.append(f"| {' | '.join([*cells, row.detail])} |")
    return "\n".join(lines)
