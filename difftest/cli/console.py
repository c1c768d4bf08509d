"""Show a run on the terminal: progress and errors on stderr, results on stdout."""

import sys
from typing import Self

from difftest.case.text_file import shown
from difftest.cli.exits import describe
from difftest.findings import CaseResult
from difftest.report import terminal, wording
from difftest.report.listener import Listener
from difftest.report.progress import Progress
from difftest.report.screen import Screen
from difftest.report.secrets import Secrets
from difftest.report.writer import ReportWriter


class Console(Listener):
    """The `Listener` for the command line. It redacts secrets from progress lines and errors."""

    def __init__(self, secrets: Secrets, *, verbose: bool = False) -> None:
        self.secrets, self._verbose = secrets, verbose
        self._stdout, self._stderr, self._progress = Screen(sys.stdout), Screen(sys.stderr), Progress(sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.clear()

    def consent(self, question: str) -> bool:
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        self._warn(f"{question} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def progress(self, line: str) -> None:
        self._progress.update(self.secrets.redact(line))

    def log(self, line: str) -> None:
        self._warn(self.secrets.redact(line).replace("\n", "\\n"))

    def say(self, line: str) -> None:
        self._progress.clear()
        self._stdout.say(line)

    def result(self, result: CaseResult) -> None:
        self._progress.clear()
        self._stdout.show(terminal.case_view(result, unicode=self._stdout.unicode, verbose=self._verbose))

    def error(self, error: Exception) -> None:
        self._warn(describe(error))

    def finish(self, writer: ReportWriter) -> None:
        """Print the totals, and write the final reports."""
        self._progress.clear()
        if len(writer.results) > 1:
            self._stdout.show([] if writer.gate else terminal.failures(writer.results))
            self.say(f"In all: {wording.summary(writer.results)}.")
        if writer.gate:
            self._stdout.show(terminal.gate_view(writer.gate))
        self.say(f"Report: {shown(writer.finish())}")

    def _warn(self, text: str, end: str = "\n") -> None:
        self._progress.clear()
        self._stderr.say(self.secrets.redact(text), end)
