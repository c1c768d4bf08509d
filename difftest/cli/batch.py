"""Run cases in turn, showing each result and keeping report.json current."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from difftest.case import Case, Overrides, Setup, load_targets
from difftest.case.text_file import shown
from difftest.cli.exits import unforeseen
from difftest.errors import BadUsage, DifftestError, ExitCode
from difftest.findings import CaseResult, exit_code
from difftest.report import terminal
from difftest.report.folder import make_folder
from difftest.report.json_file import write_report
from difftest.report.progress import Progress
from difftest.report.results import named, untested
from difftest.report.screen import Screen
from difftest.report.secrets import Secrets

if TYPE_CHECKING:
    from difftest.runner import Runner


def run_targets(
    targets: list[str], overrides: Overrides, out: Path | None, *, install: bool, require_gpu: bool
) -> ExitCode:
    missing: set[str] = set()

    def available(setup: Setup) -> bool:
        from difftest.runner import environments

        if not environments.available(setup):
            missing.add(setup.name)
        return setup.name not in missing

    cases = load_targets(targets, replace(overrides, available=available))
    return _Batch(cases, make_folder(out, Path.cwd()), install, missing).run(require_gpu)


class _Batch:
    def __init__(self, cases: list[Case], out: Path, install: bool, missing: set[str]) -> None:
        self.out, self.install, self.missing = out, install, missing
        self.secrets = Secrets(cases)
        self.runs = [(case, dtype) for case in cases for dtype in case.dtypes]
        self.results = [self.secrets.hide(untested(case, dtype)) for case, dtype in self.runs]
        self.stdout, self.stderr, self.progress = Screen(sys.stdout), Screen(sys.stderr), Progress(sys.stderr)
        self.counter = ""
        self.bad_usage = False

    def run(self, require_gpu: bool) -> ExitCode:
        report = write_report(self.out, self.results)
        try:
            self._run_all(require_gpu)
        except DifftestError as error:
            self.stderr.say(self.secrets.hide(str(error)))
            return error.exit_code
        except Exception:
            self.stderr.say(self.secrets.hide(unforeseen()))
            return ExitCode.COULD_NOT_TEST
        finally:
            self.secrets.hide_in_logs(self.out)
            if len(self.results) > 1:
                self.stdout.show(terminal.failures(self.results))
                self.stdout.say(f"In all: {terminal.summary(self.results)}.")
            self.stdout.say(f"Report: {shown(report)}")
        return ExitCode.USAGE if self.bad_usage else exit_code(self.results)

    def _run_all(self, require_gpu: bool) -> None:
        from difftest.runner import Runner

        try:
            with Runner(self.out, consent=self._consent, progress=self._tell, require_gpu=require_gpu) as runner:
                for index, (case, dtype) in enumerate(self.runs):
                    self.counter = f"[{index + 1}/{len(self.runs)}] " if len(self.runs) > 1 else ""
                    self.results[index] = self.secrets.hide(self._run_one(runner, case, dtype))
                    write_report(self.out, self.results)
                    self.progress.clear()
                    self.stdout.show(terminal.case_view(self.results[index], unicode=self.stdout.unicode))
        finally:
            self.progress.clear()

    def _run_one(self, runner: "Runner", case: Case, dtype: str | None) -> CaseResult:
        try:
            result = named(runner.run(case, dtype), case)
        except DifftestError as error:
            if isinstance(error, BadUsage):
                self.bad_usage = True
                self.progress.clear()
                self.stderr.say(self.secrets.hide(str(error)))
            return untested(case, dtype, str(error))
        left_out = sorted(self.missing - {setup.name for setup in case.candidates})
        return replace(result, notes=[*result.notes, *(f"Left out {name}: it is not installed." for name in left_out)])

    def _tell(self, line: str) -> None:
        self.progress.update(self.secrets.hide(self.counter + line))

    def _consent(self, question: str) -> bool:
        if self.install:
            return True
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        self.progress.clear()
        self.stderr.say(f"{self.secrets.hide(question)} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")
