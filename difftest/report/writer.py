"""Write a run's reports: lock the folder, redact secrets, and keep report.json current."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from difftest.errors import CouldNotTest, ExitCode
from difftest.findings import CaseResult, exit_code
from difftest.report import html, junit, markdown
from difftest.report.folder import locked_folder, write_text
from difftest.report.json_file import RunningReport
from difftest.report.results import GateOutcome
from difftest.report.secrets import Secrets
from difftest.report.shards import Shard


class ReportWriter:
    """A context manager that writes reports to `folder`, and locks it against other runs."""

    def __init__(
        self, out: Path | None, secrets: Secrets | None = None, shard: Shard | None = None, base: Path | None = None
    ) -> None:
        """Without `secrets`, the results must be redacted already. `out` and `base` are passed to `make_folder`."""
        self.secrets, self.shard = secrets or Secrets([], {}), shard
        self.results: list[CaseResult] = []
        self.gate: GateOutcome | None = None
        self._lock, self._held, self._json = locked_folder(out, base or Path.cwd()), ExitStack(), RunningReport()

    def __enter__(self) -> Self:
        self.folder = self._held.enter_context(self._lock)
        self._held.callback(self.secrets.redact_logs, self.folder)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def empty_shard(self) -> bool:
        """Whether this shard has no runs, as when a CI matrix has more jobs than runs."""
        return self.shard is not None and not self.shard.size

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.OK if self.empty_shard and not self.results else exit_code(self.results)

    def add(self, result: CaseResult, index: int | None = None) -> CaseResult:
        """Redact `result`, put it at `index` or else at the end, and return it. Nothing is written yet."""
        index = len(self.results) if index is None else index
        self.results[index : index + 1] = [self.secrets.redact(result)]
        return self.results[index]

    def write_json(self) -> None:
        """Write only report.json, which is cheap enough to do after each case."""
        self._json.write(self.folder, self.results, self.gate, self.shard)

    def write(self) -> Path:
        """Write every report, and return the HTML page. Call it before a run too, to replace an earlier run's files."""
        self.write_json()
        write_text(self.folder / "junit.xml", junit.document(self.results, self.gate))
        write_text(self.folder / "summary.md", markdown.summary(self.results, self.gate))
        return write_text(self.folder / "report.html", html.page(self.results, self.gate))

    def finish(self) -> Path:
        """Call `write`, and append the summary to the GitHub Actions step summary, if there is one."""
        page = self.write()
        if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with Path(step_summary).open("a", encoding="utf-8") as file:
                    file.write("\n" + markdown.summary(self.results, self.gate))
            except OSError as error:
                problem = f"{step_summary} cannot be written: {error.strerror}."
                raise CouldNotTest(f"GITHUB_STEP_SUMMARY: {problem}") from None
        return page
