"""State shared by the cases of one pytest process: their names, their secrets and the runner."""

import re
import signal
import sys
import threading
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from difftest.case import Case, Overrides, case_files, load_case, unique_names
from difftest.report.folder import make_folder

if TYPE_CHECKING:
    from difftest.report.secrets import Secrets
    from difftest.runner import Runner, RunOptions


class CaseSession:
    def __init__(self, config: pytest.Config, folders: list[Path]) -> None:
        self.config, self.folders = config, folders
        self.cases: list[Case] = []
        self.overrides = Overrides(
            engines=config.getoption("difftest_engines") or (),
            commands=config.getoption("difftest_command") or (),
            effort=config.getoption("difftest_effort"),
        )
        self.plan_sent = False
        self._placed: dict[int, Case] = {}
        self._cleanup = ExitStack()

    def load(self, path: Path) -> Case:
        self.cases.append(load_case(path, self.overrides, name=self._names.get(path)))
        return self.cases[-1]

    def placed(self, case: Case) -> Case:
        """Return `case` restricted to this worker's GPUs.

        Every call returns the same object, because the runner reuses a reference only for an identical case object.
        """
        worker = getattr(self.config, "workerinput", None)
        if worker is None:
            return case
        if id(case) not in self._placed:
            from difftest.pytest_plugin.gpus import on_own_gpus

            number = int(re.sub(r"\D", "", worker["workerid"]) or 0)
            self._placed[id(case)] = on_own_gpus(case, number, worker["workercount"])
        return self._placed[id(case)]

    @cached_property
    def _names(self) -> dict[Path, str]:
        """The name of each case file, derived from all cases so that it does not depend on which are selected."""
        files = list(dict.fromkeys(file for folder in self.folders if folder.is_dir() for file in case_files(folder)))
        return dict(zip(files, unique_names([file.parent / file.stem for file in files]), strict=True))

    @cached_property
    def secrets(self) -> "Secrets":
        """The secrets of all loaded cases. The value is cached, so do not read it before collection ends."""
        from difftest.report.secrets import Secrets

        return Secrets(self.cases)

    @cached_property
    def options(self) -> "RunOptions":
        from difftest.runner import RunOptions

        return RunOptions(
            install=self.config.getoption("difftest_install"),
            require_gpu=bool(self.config.getoption("--require-gpu", False)),
            reuse=not self.config.getoption("difftest_no_cache"),
            served=self.config.getoption("difftest_served"),
        )

    @cached_property
    def runner(self) -> "Runner":
        from difftest.report.screen import Screen, escaped
        from difftest.runner import Runner

        out = self._out()
        self._unwind_on_sigterm()
        self._cleanup.callback(self.secrets.redact_logs, out)
        runner = Runner(
            out, self.options, progress=lambda line: Screen(sys.stderr).say(escaped(self.secrets.redact(line)))
        )
        return self._cleanup.enter_context(runner)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._cleanup.close()

    def _out(self) -> Path:
        if worker := getattr(self.config, "workerinput", None):
            # Two workers may each run the reference of one case, and must not share its log.
            return make_folder(Path(worker["workerid"]), Path(worker["difftest_out"]))
        return self.config.pluginmanager.get_plugin("difftest-recorder").writer.folder  # type: ignore[union-attr]

    def _unwind_on_sigterm(self) -> None:
        """Treat SIGTERM like Ctrl-C, so that a cancelled CI job does not leave engines running."""
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
