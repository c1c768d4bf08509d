"""The Python API. Only the names in `__all__` are public; the package's other modules are private."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.case import Overrides
from difftest.errors import DifftestError, ExitCode
from difftest.report.json_file import to_json
from difftest.report.kept_tensors import Tensors, read_tensors
from difftest.report.listener import Listener
from difftest.runner import RunOptions
from difftest.suite import Suite

__all__ = ["DifftestError", "Report", "run"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of `run`."""

    exit_code: int
    """The exit code that `difftest run` would return."""
    cases: list[dict[str, Any]]
    """The ``cases`` list of report.json."""
    folder: Path
    """The folder with the reports and logs."""

    @property
    def passed(self) -> bool:
        return self.exit_code == ExitCode.OK

    def __bool__(self) -> bool:
        """Return `passed`, so that ``assert run(...)`` can fail."""
        return self.passed

    def tensors(
        self,
        module: str | None = None,
        *,
        engine: str | None = None,
        case: str | None = None,
        input: str | None = None,
        kind: str | None = None,
    ) -> Tensors:
        """Return both sides' tensors for a module, under its transformers name. `run` needs `keep_tensors` for this.

        `module`, `input` and `kind` default to where the first divergence shows. `engine` and `case` can be left out if
        the tensors of only one were kept. Raise `DifftestError`, listing what was kept, if there are no such tensors.
        """
        return read_tensors(self.cases, case=case, engine=engine, module=module, input=input, kind=kind)


def run(
    *targets: str | os.PathLike[str],
    engines: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    command: str | None = None,
    cache: bool = True,
    keep_tensors: bool | str | Iterable[str] = False,
) -> Report:
    """Run the targets like `difftest run`, but print nothing and install nothing.

    `command` is a launch line, as for --command.
    `keep_tensors` is True for the first divergence, or globs of module names.
    A bad target or case raises `DifftestError`.
    """
    names = [engines] if isinstance(engines, str) else list(engines)
    overrides = Overrides(engines=names, commands=[] if command is None else [command])
    paths = [os.fspath(target) for target in targets]
    if isinstance(keep_tensors, bool):
        keep_tensors = [""] if keep_tensors else []
    globs = (keep_tensors,) if isinstance(keep_tensors, str) else tuple(keep_tensors)
    suite = Suite(paths, overrides, RunOptions(reuse=cache, keep_tensors=globs), None if out is None else Path(out))
    with suite.writer as writer:
        try:
            suite.run(Listener())
        except DifftestError as error:
            raise type(error)(writer.secrets.redact(str(error))) from None
        finally:
            writer.write()
    return Report(exit_code=int(writer.exit_code), cases=to_json(writer.results), folder=writer.folder)
