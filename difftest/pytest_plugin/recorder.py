"""Gather results into one report and one exit code.

All it knows comes on test reports, since under pytest-xdist those are all that reaches this process.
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
"""A report's attribute: JSON with any of ``plan``, ``only_cases``, ``shard``, ``result`` and ``bad_usage``."""
SHARD = pytest.StashKey[dict[str, Any]]()
"""The fields of the `Shard`, in a process that has collected and divided the cases."""


class Recorder:
    def __init__(self, config: pytest.Config, folders: list[Path]) -> None:
        self.config, self._folders = config, folders
        self.asked: Path | None = config.getoption("difftest_out")
        self.tests: dict[str, tuple[str, CaseResult]] = {}
        """For each test, the run that it belongs to and its result so far."""
        self.only_cases = True
        self.bad_usage = False
        self.report: Path | None = None
        self.trouble: str | None = None
        self.shard: Shard | None = None

    @cached_property
    def writer(self) -> ReportWriter:
        """The folder stays locked until pytest ends, also on behalf of pytest-xdist's workers."""
        from difftest.report.writer import ReportWriter

        self.config.add_cleanup((held := ExitStack()).close)
        base = self.config.invocation_params.dir if self.asked else self.config.rootpath
        return held.enter_context(ReportWriter(self.asked, base=base))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        """A worker writes logs without waiting for this process, so the folder is held before it gets a case."""
        if self.config.getoption("difftest_out") and any(map(self._may_be_case, ids)):
            try:
                _ = self.writer
            except DifftestError as error:
                pytest.exit(str(error), returncode=error.exit_code)

    def _may_be_case(self, nodeid: str) -> bool:
        root, file = self.config.rootpath, nodeid.partition("::")[0]
        # Outside pytest's root, an id starts from the argument that led to the file, and may not name it at all.
        within = ((root / file).is_relative_to(folder) or not folder.is_relative_to(root) for folder in self._folders)
        return (file in ("", ".") or file.lower().endswith((".yaml", ".yml"))) and any(within)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # The folder cannot be claimed yet, since there may be no case. The process id keeps it apart.
        self.asked = self.asked or self.config.rootpath / DEFAULT_PARENT / f"{timestamp()}-{os.getpid()}"
        node.workerinput["difftest_out"] = str(self.config.invocation_params.dir / self.asked)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._learn_shard(getattr(node, "workeroutput", {}).get("difftest_shard"))

    def _learn_shard(self, fields: dict[str, Any] | None) -> None:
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
        self._learn_shard(message.get("shard"))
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
        self._learn_shard(self.config.stash.get(SHARD, None))
        empty_shard = self.shard is not None and not self.shard.size
        if empty_shard and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = exitstatus = pytest.ExitCode.OK
        # pytest-xdist reports -x as an interruption.
        failed_enough = 0 < (self.config.getoption("maxfail") or 0) <= session.testsfailed
        finished = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        ran_its_course = exitstatus in finished or (exitstatus == pytest.ExitCode.INTERRUPTED and failed_enough)
        if self.bad_usage and (ran_its_course or exitstatus == pytest.ExitCode.USAGE_ERROR):
            session.exitstatus = int(ExitCode.USAGE)
        elif self.tests and self.only_cases and ran_its_course:
            session.exitstatus = int(exit_code(self.results())) or exitstatus
        if self.report or (empty_shard and ran_its_course and not self.config.getoption("collectonly")):
            try:
                self.writer.results, self.writer.shard = self.results(), self.shard
                self.report = self.writer.finish()
            except DifftestError as error:
                self.trouble = str(error)
                session.exitstatus = session.exitstatus or int(error.exit_code)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self.report or self.trouble:
            from difftest.report.screen import escaped
            from difftest.report.terminal import failures
            from difftest.report.wording import summary

            terminalreporter.write_sep("-", "difftest")
            if self.shard:
                terminalreporter.write_line(self.shard.summary())
            for line in failures(self.results()):
                terminalreporter.write_line(line.plain)
            terminalreporter.write_line(f"In all: {summary(self.results())}.")
            terminalreporter.write_line(escaped(self.trouble or f"Report: {self.report}"))
