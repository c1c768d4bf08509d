"""difftest from Python. What `__all__` lists is public; every other module of the package is not."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.case import Case, Overrides, load_targets
from difftest.errors import DifftestError, ExitCode
from difftest.findings import exit_code
from difftest.report.files import write_reports
from difftest.report.folder import held_folder
from difftest.report.json_file import RunningReport, to_json
from difftest.report.results import reported, untested
from difftest.report.secrets import Secrets
from difftest.runner import Runner

__all__ = ["DifftestError", "Report", "run"]


@dataclass(frozen=True, kw_only=True)
class Report:
    exit_code: int
    """As `difftest run` would end."""
    cases: list[dict[str, Any]]
    """As in report.json."""
    folder: Path

    @property
    def passed(self) -> bool:
        return self.exit_code == ExitCode.OK

    def __bool__(self) -> bool:
        """Otherwise ``assert run(...)`` could never fail."""
        return self.passed


def run(
    *targets: str | os.PathLike[str],
    engines: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    cache: bool = True,
) -> Report:
    """As `difftest run`, but it prints and installs nothing. A bad target or case raises `DifftestError`."""
    overrides = Overrides(engines=[engines] if isinstance(engines, str) else list(engines))
    cases = load_targets([os.fspath(target) for target in targets], overrides)
    with held_folder(None if out is None else Path(out), Path.cwd()) as folder:
        return _run(cases, overrides, folder, cache=cache)


def _run(cases: list[Case], overrides: Overrides, folder: Path, *, cache: bool) -> Report:
    secrets = Secrets(cases)
    runs = [(case, dtype) for case in cases for dtype in case.dtypes]
    results = [secrets.hide(reported(untested(case, dtype), case, dtype, overrides)) for case, dtype in runs]
    write_reports(folder, results)
    report = RunningReport()
    try:
        with Runner(folder, consent=lambda question: False, progress=lambda line: None, reuse=cache) as runner:
            for index, outcome in runner.run_all(runs):
                if isinstance(outcome, DifftestError):
                    raise outcome
                results[index] = secrets.hide(reported(outcome, *runs[index], overrides))
                report.write(folder, results)
    except DifftestError as error:
        raise type(error)(secrets.hide(str(error))) from None
    finally:
        secrets.hide_in_logs(folder)
        write_reports(folder, results)
    return Report(exit_code=int(exit_code(results)), cases=to_json(results), folder=folder)
