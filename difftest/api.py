"""difftest from Python. What `__all__` lists is public; every other module of the package is not."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.case import Overrides
from difftest.errors import DifftestError, ExitCode
from difftest.report.json_file import to_json
from difftest.report.listener import Listener
from difftest.runner import RunOptions
from difftest.suite import Suite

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
    paths = [os.fspath(target) for target in targets]
    suite = Suite(paths, overrides, RunOptions(reuse=cache), None if out is None else Path(out))
    with suite.writer as writer:
        try:
            suite.run(Listener())
        except DifftestError as error:
            raise type(error)(writer.secrets.redact(str(error))) from None
        finally:
            writer.write()
    return Report(exit_code=int(writer.exit_code), cases=to_json(writer.results), folder=writer.folder)
