"""`difftest doctor`."""

from typing import Annotated

import typer

from difftest.cli.flags import option
from difftest.errors import ExitCode


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    engines: Annotated[
        list[str] | None, option("--engines", "NAME,...", "The engines that must work. Default: those installed.")
    ] = None,
    install: Annotated[bool, typer.Option("--install", help="Install missing engines.")] = False,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail if no GPU is visible.")] = False,
) -> None:
    """Check the driver, compilers, disk and engines, then run a tiny clean case and a planted fault on each engine.

    Exit codes: 0 this machine can test, 2 bad usage, 3 it cannot test.
    """
    from difftest.cli.console import Console
    from difftest.doctor import examine
    from difftest.report.secrets import Secrets
    from difftest.runner import RunOptions

    named = [name.strip().lower() for listed in engines or () for name in listed.split(",") if name.strip()]
    with Console(Secrets([])) as console:
        diagnosis = examine(named, RunOptions(install=install, require_gpu=require_gpu), console)
        console.say(diagnosis.as_json() if as_json else diagnosis.as_text())
    raise typer.Exit(ExitCode.OK if diagnosis.can_test else ExitCode.COULD_NOT_TEST)
