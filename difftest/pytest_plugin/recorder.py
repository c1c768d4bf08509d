"""Gather results into one report and one exit code.

Results arrive attached to test reports, since pytest-xdist forwards those from its workers to this process.
"""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from difftest.errors import DifftestError, ExitCode
from difftest.findings import CaseResult, exit_code
from difftest.report.folder import DEFAULT_PARENT, timestamp

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from difftest.report.shards import Shard
    from difftest.report.writer import ReportWriter

MESSAGE = "difftest_message"
"""The report attribute with JSON for any of ``plan``, ``only_cases``, ``shard``, ``result`` and ``bad_usage``."""
SHARD = pytest.StashKey[dict[str, Any]]()
"""The fields of the `Shard`, in a process that has collected and divided the cases."""


class Recorder:
    """A plugin in pytest's main process that writes the reports and sets the exit code."""

    def __init__(self, config: pytest.Config, folders: list[Path]) -> None:
        self.config, self._folders = config, folders
        self.out: Path | None = config.getoption("difftest_out")
        self.tests: dict[str, tuple[str, CaseResult]] = {}
        """The run id and the latest result of each test, by test id."""
        self.only_cases = True
        self.bad_usage = False
        self.report: Path | None = None
        self.write_error: str | None = None
        self.shard: Shard | None = None

    @cached_property
    def writer(self) -> ReportWriter:
        """The report writer. It locks the folder until pytest exits, which also covers pytest-xdist's workers."""
        from difftest.report.writer import ReportWriter

        self.config.add_cleanup((stack := ExitStack()).close)
        base = self.config.invocation_params.dir if self.out else self.config.rootpath
        return stack.enter_context(ReportWriter(self.out, base=base))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        """Lock the folder before a worker gets a case, since workers write logs without waiting for this process."""
        if self.config.getoption("difftest_out") and any(map(self._may_be_case, ids)):
            try:
                _ = self.writer
            except DifftestError as error:
                pytest.exit(str(error), returncode=error.exit_code)

    def _may_be_case(self, nodeid: str) -> bool:
        root, file = self.config.rootpath, nodeid.partition("::")[0]
        # Outside pytest's root, a node id is relative to the command-line argument, and may omit the file name.
        within = ((root / file).is_relative_to(folder) or not folder.is_relative_to(root) for folder in self._folders)
        return (file in ("", ".") or file.lower().endswith((".yaml", ".yml"))) and any(within)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # The folder cannot be created yet, since there may be no case. The process id makes its name unique.
        self.out = self.out or self.config.rootpath / DEFAULT_PARENT / f"{timestamp()}-{os.getpid()}"
        node.workerinput["difftest_out"] = str(self.config.invocation_params.dir / self.out)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._set_shard(getattr(node, "workeroutput", {}).get("difftest_shard"))

    def _set_shard(self, fields: dict[str, Any] | None) -> None:
        if fields:
            from difftest.report.shards import Shard

            self.shard = Shard(**fields)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and hasattr(report, MESSAGE):
            self.bad_usage = True
        elif report.failed:
            self.only_cases = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, MESSAGE):
            return
        from difftest.report.json_file import from_json

        message = json.loads(getattr(report, MESSAGE))
        self.only_cases &= message.get("only_cases", True)
        self.bad_usage |= message.get("bad_usage", False)
        self._set_shard(message.get("shard"))
        for test, run, result in message.get("plan", ()):
            self.tests.setdefault(test, (run, from_json(result)))
        if "result" in message:
            test, run, result = message["result"]
            self.tests[test] = run, from_json(result)
        try:
            self.writer.results, self.writer.shard = self.results(), self.shard
            if self.report is None:
                self.report = self.writer.write()
            else:
                self.writer.write_json()
        except DifftestError as error:
            pytest.exit(str(error), returncode=error.exit_code)

    def results(self) -> list[CaseResult]:
        """Merge the tests' results into one per case and dtype, and add the notes that compare engines."""
        from difftest.judge import cross_engine
        from difftest.report.results import merge

        runs: dict[str, list[CaseResult]] = {}
        for run, result in self.tests.values():
            runs.setdefault(run, []).append(result)
        merged = [merge(parts) for parts in runs.values()]
        for result in merged:
            result.engines = [replace(engine, notes=list(engine.notes)) for engine in result.engines]
            cross_engine.add_notes(result.engines)
        return merged

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._set_shard(self.config.stash.get(SHARD, None))
        empty_shard = self.shard is not None and not self.shard.size
        if empty_shard and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = exitstatus = pytest.ExitCode.OK
        # pytest-xdist reports -x as an interruption.
        failed_enough = 0 < (self.config.getoption("maxfail") or 0) <= session.testsfailed
        finished = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        completed = exitstatus in finished or (exitstatus == pytest.ExitCode.INTERRUPTED and failed_enough)
        if self.bad_usage and (completed or exitstatus == pytest.ExitCode.USAGE_ERROR):
            session.exitstatus = int(ExitCode.USAGE)
        elif self.tests and self.only_cases and completed:
            session.exitstatus = int(exit_code(self.results())) or exitstatus
        if self.report or (empty_shard and completed and not self.config.getoption("collectonly")):
            try:
                self.writer.results, self.writer.shard = self.results(), self.shard
                self.report = self.writer.finish()
            except DifftestError as error:
                self.write_error = str(error)
                session.exitstatus = session.exitstatus or int(error.exit_code)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self.report or self.write_error:
            from difftest.report.screen import escaped
            from difftest.report.terminal import failures
            from difftest.report.wording import summary

            terminalreporter.write_sep("-", "difftest")
            if self.shard:
                terminalreporter.write_line(self.shard.summary())
            for line in failures(self.results()):
                terminalreporter.write_line(line.plain)
            terminalreporter.write_line(f"In all: {summary(self.results())}.")
            terminalreporter.write_line(escaped(self.write_error or f"Report: {self.report}"))
