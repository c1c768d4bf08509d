"""Write every report of a run, from the one list of results."""

import os
from collections.abc import Sequence
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.findings import CaseResult
from difftest.report import html, junit, markdown
from difftest.report.folder import write_text
from difftest.report.json_file import write_report
from difftest.report.results import GateOutcome
from difftest.report.shards import Shard


def write_reports(
    folder: Path, results: Sequence[CaseResult], gate: GateOutcome | None = None, shard: Shard | None = None
) -> Path:
    """Also called before a run, so that nothing in the folder is left over from an earlier one. Returns the page."""
    write_report(folder, results, gate, shard)
    write_text(folder / "junit.xml", junit.document(results, gate))
    write_text(folder / "summary.md", markdown.summary(results, gate))
    return write_text(folder / "report.html", html.page(results, gate))


def finish_reports(
    folder: Path, results: Sequence[CaseResult], gate: GateOutcome | None = None, shard: Shard | None = None
) -> Path:
    page = write_reports(folder, results, gate, shard)
    if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(step_summary).open("a", encoding="utf-8") as file:
                file.write("\n" + markdown.summary(results, gate))
        except OSError as error:
            raise CouldNotTest(f"GITHUB_STEP_SUMMARY: {step_summary} cannot be written: {error.strerror}.") from None
    return page
