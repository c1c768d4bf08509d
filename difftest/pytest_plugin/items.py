"""A case file as a pytest collector, and each of its dtypes and engines as a test.

The modules that format results are imported lazily, so that collection stays fast.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from difftest.case import Case, is_case_file
from difftest.errors import BadUsage, DifftestError
from difftest.findings import CaseResult, Verdict
from difftest.pytest_plugin.recorder import MESSAGE, SHARD
from difftest.pytest_plugin.session import CaseSession
from difftest.report.results import reported, untested

_SESSION = pytest.StashKey[CaseSession]()


def collect(path: Path, parent: pytest.Collector, folders: list[Path]) -> CaseFile | None:
    """Return a collector if `path` is a case file. The first case also registers the session-wide plugins."""
    if not any(is_case_file(path, folder) for folder in folders):
        return None
    config = parent.config
    if _SESSION not in config.stash:
        config.stash[_SESSION] = CaseSession(config, folders)
        config.pluginmanager.register(config.stash[_SESSION], "difftest-session")
        config.pluginmanager.register(_Messages(), "difftest-messages")
    return CaseFile.from_parent(parent, path=path)


def conclude(result: CaseResult, *, verbose: bool = False) -> None:
    """Pass, skip, xfail or fail the current test, according to the verdict of the result's only engine."""
    from difftest.report import wording
    from difftest.report.screen import escaped
    from difftest.report.terminal import case_view

    (engine,) = result.engines
    if engine.verdict == Verdict.SKIPPED:
        pytest.skip(escaped(engine.reason or "skipped"))
    if engine.verdict == Verdict.EXPECTED:
        pytest.xfail(escaped(engine.reason or wording.headline(engine)))
    if engine.verdict != Verdict.MATCH:
        # The first line is all that pytest's short summary shows.
        view = case_view(result, unicode=False, verbose=verbose)
        lines = [escaped(wording.headline(engine)), "", *(line.plain for line in view)]
        pytest.fail("\n".join(lines).rstrip(), pytrace=False)


class CaseFile(pytest.File):
    def collect(self) -> Iterator[CaseTest]:
        try:
            case = self.config.stash[_SESSION].load(self.path)
        except DifftestError as error:
            from difftest.report.screen import escaped

            raise self.CollectError(escaped(str(error))) from None
        for tag in case.tags:
            self.config.addinivalue_line("markers", f"{tag}: a tag of difftest cases")
            self.add_marker(tag)
        for dtype in case.dtypes:
            for setup in case.candidates:
                name = f"{setup.name}[{dtype}]" if dtype else setup.name
                # Without an explicit id, pytest 9.2 treats the brackets as part of the name, and --lf finds no match.
                nodeid = f"{self.nodeid}::{name}"
                yield CaseTest.from_parent(self, name=name, nodeid=nodeid, case=case, dtype=dtype, engine=setup.name)


class CaseTest(pytest.Item):
    def __init__(self, *, case: Case, dtype: str | None, engine: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case, self.dtype, self.engine = case, dtype, engine
        self.result = untested(case, dtype, only=engine)
        self.bad_usage = False

    def runtest(self) -> None:
        shared = self.config.stash[_SESSION]
        self.result = untested(self.case, self.dtype, only=self.engine)
        try:
            placed = shared.placed(self.case)
            # GPU placement drops a default engine that is not installed. The runner must see it, to report why.
            case = placed if any(setup.name == self.engine for setup in placed.candidates) else self.case
            self.result = shared.runner.run(case, self.dtype, only=self.engine)
        except DifftestError as error:
            self.bad_usage = isinstance(error, BadUsage)
            self.result = untested(self.case, self.dtype, str(error), only=self.engine)
        conclude(self._reported(), verbose=self.config.getoption("verbose") > 0)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        from difftest.report.screen import escaped

        if excinfo.errisinstance(pytest.fail.Exception):
            return super().repr_failure(excinfo)
        # The native style leaves out arguments and locals, which contain the case's environment variables.
        text = self.config.stash[_SESSION].secrets.redact(str(excinfo.getrepr(style="native")))
        return escaped(text, keep="\n")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.case.name} {self.name}"

    def entry(self) -> tuple[str, str, Any]:
        """Return this test's id, its run's id and its result as JSON, for the `Recorder`."""
        from difftest.report.json_file import to_json

        run = f"{self.case.name}/{self.dtype}"
        return f"{run}/{self.engine}", run, to_json(self._reported())

    def _reported(self) -> CaseResult:
        shared = self.config.stash[_SESSION]
        return shared.secrets.redact(
            reported(self.result, self.case, self.dtype, shared.overrides, shared.options.flags)
        )


class _Messages:
    """A plugin that attaches the data that the `Recorder` needs to pytest's reports."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, CaseFile):
            setattr(report, MESSAGE, "{}")
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if not isinstance(item, CaseTest) or item.config.getoption("setuponly", False):
            return report
        message = self._plan(item.session)
        if report.when == "setup" and report.skipped:
            reason = "Skipped by a pytest marker or hook."
            item.result = untested(item.case, item.dtype, reason, item.engine, Verdict.SKIPPED)
        if report.when == "call" or report.skipped:
            message |= {"result": item.entry(), "bad_usage": item.bad_usage}
        if report.skipped and isinstance(report.longrepr, tuple):
            report.longrepr = (str(item.path), 1, report.longrepr[2])
        if message:
            setattr(report, MESSAGE, json.dumps(message))
        return report

    def _plan(self, session: pytest.Session) -> dict[str, Any]:
        """Return the list of collected tests and the shard on the first call in a process, and nothing afterwards."""
        shared = session.config.stash[_SESSION]
        if shared.plan_sent:
            return {}
        shared.plan_sent = True
        tests = [item for item in session.items if isinstance(item, CaseTest)]
        return {
            "plan": [test.entry() for test in tests],
            "only_cases": len(tests) == len(session.items),
            "shard": session.config.stash.get(SHARD, None),
        }
