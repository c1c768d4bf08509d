"""Run cases, showing each result and keeping report.json current."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from difftest import environments
from difftest.case import Case, Setup, load_targets
from difftest.case.text_file import shown
from difftest.cli.exits import unforeseen
from difftest.cli.flags import CaseFlags
from difftest.cluster import Cluster, TaskOptions, usable_address
from difftest.errors import BadUsage, DifftestError, ExitCode
from difftest.findings import CaseResult, exit_code
from difftest.report import shards, terminal, wording
from difftest.report.files import finish_reports, write_reports
from difftest.report.folder import held_folder
from difftest.report.json_file import RunningReport
from difftest.report.progress import Progress
from difftest.report.results import GateOutcome, ReportedCase, reported, untested
from difftest.report.screen import Screen
from difftest.report.secrets import Secrets
from difftest.runner import Runner


class Batch:
    """Holds its folder, `out`, while it is entered."""

    def __init__(
        self,
        targets: list[str],
        flags: CaseFlags,
        out: Path | None,
        *,
        served: bool = False,
        reuse: bool = False,
        shard: str | None = None,
        ray: str | None = None,
    ) -> None:
        self._flags, self._served, self._reuse = flags, served, reuse
        part = None if shard is None else shards.parse(shard, "--shard")
        self._ray = None if ray is None else usable_address(ray)
        self._missing: set[str] = set()
        self._overrides = replace(flags.overrides(), available=self._available)
        cases = load_targets(targets, self._overrides)
        self._asked, self._held, self.secrets = out, ExitStack(), Secrets(cases)
        self._runs = [(case, dtype) for case in cases for dtype in case.dtypes]
        self.shard: shards.Shard | None = None
        self.own = self._all = {(case.name, dtype) for case, dtype in self._runs}
        if part:
            engines = (setup.name for case in cases for setup in case.candidates)
            self.shard, self.own = shards.divide(self._all, engines, *part)
            self._runs = [(case, dtype) for case, dtype in self._runs if (case.name, dtype) in self.own]
        self.results = [self._reported(untested(case, dtype), case, dtype) for case, dtype in self._runs]
        self.stdout, self._stderr, self._progress = Screen(sys.stdout), Screen(sys.stderr), Progress(sys.stderr)
        self._counter = ""
        self._bad_usage, self._report = False, RunningReport()

    def __enter__(self) -> Self:
        self.out = self._held.enter_context(held_folder(self._asked, Path.cwd()))
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def elsewhere(self) -> set[shards.Run]:
        """The runs of the other shards."""
        return self._all - self.own

    def run(self) -> ExitCode | None:
        """Returns the exit code of what went wrong, if that is more than the results say."""
        try:
            self._run_all()
        except DifftestError as error:
            self._stderr.say(self.secrets.hide(str(error)))
            return error.exit_code
        except Exception:
            self._stderr.say(self.secrets.hide(unforeseen()))
            return ExitCode.COULD_NOT_TEST
        finally:
            self.secrets.hide_in_logs(self.out)
        return ExitCode.USAGE if self._bad_usage else None

    def begin(self, runner: Runner | Cluster) -> None:
        write_reports(self.out, self.results, shard=self.shard)

    def record(self, index: int) -> None:
        self._report.write(self.out, self.results, shard=self.shard)
        self.stdout.show(terminal.case_view(self.results[index], unicode=self.stdout.unicode))

    def _open(self) -> Runner | Cluster:
        options = {"require_gpu": self._flags.require_gpu, "served": self._served, "reuse": self._reuse}
        if self._ray is None:
            return Runner(self.out, consent=self._consent, progress=self._tell, **options)
        terms = TaskOptions(out=self.out.absolute(), install=self._flags.install, secrets=Secrets, **options)
        return Cluster(self._ray, terms, progress=self._tell)

    def _run_all(self) -> None:
        if self.shard:
            self.stdout.say(self.shard.summary())
        try:
            with self._open() as runner:
                self.begin(runner)
                self._count(0)
                for done, (index, outcome) in enumerate(runner.run_all(self._runs), 1):
                    case, dtype = self._runs[index]
                    self._progress.clear()
                    self.results[index] = self._reported(self._result(outcome, case, dtype), case, dtype)
                    self.record(index)
                    self._count(done)
        finally:
            self._progress.clear()

    def _count(self, done: int) -> None:
        self._counter = f"[{done + 1}/{len(self._runs)}] " if len(self._runs) > 1 else ""

    def _result(self, result: CaseResult | DifftestError, case: Case, dtype: str | None) -> CaseResult:
        if isinstance(result, DifftestError):
            if isinstance(result, BadUsage):
                self._bad_usage = True
                self._stderr.say(self.secrets.hide(str(result)))
            return untested(case, dtype, str(result))
        left_out = sorted(self._missing - {setup.name for setup in case.candidates})
        return replace(result, notes=[*result.notes, *(f"Left out {name}: it is not installed." for name in left_out)])

    def _reported(self, result: CaseResult, case: Case, dtype: str | None) -> ReportedCase:
        return self.secrets.hide(reported(result, case, dtype, self._overrides, ["--served"] if self._served else []))

    def _available(self, setup: Setup) -> bool:
        # What is installed here says nothing about a cluster's nodes.
        if self._ray is None and not environments.available(setup):
            self._missing.add(setup.name)
        return setup.name not in self._missing

    def _tell(self, line: str) -> None:
        self._progress.update(self.secrets.hide(self._counter + line))

    def _consent(self, question: str) -> bool:
        if self._flags.install:
            return True
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        self._progress.clear()
        self._stderr.say(f"{self.secrets.hide(question)} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def outcome_of(results: Sequence[CaseResult], shard: shards.Shard | None) -> ExitCode:
    """A matrix may have more jobs than there are runs."""
    return ExitCode.OK if shard and not shard.size and not results else exit_code(results)


def close(
    out: Path, results: Sequence[CaseResult], gate: GateOutcome | None = None, shard: shards.Shard | None = None
) -> None:
    """Writes the reports, and sums up."""
    stdout = Screen(sys.stdout)
    if len(results) > 1:
        stdout.show([] if gate else terminal.failures(results))
        stdout.say(f"In all: {wording.summary(results)}.")
    if gate:
        stdout.show(terminal.gate_view(gate))
    stdout.say(f"Report: {shown(finish_reports(out, results, gate, shard))}")
