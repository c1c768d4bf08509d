"""`difftest bisect`."""

from typing import Annotated

import typer

from difftest.cli.flags import CaseFlags, Out, Verbose, option, with_case_flags
from difftest.errors import exit_code_of


@with_case_flags
def bisect(
    flags: CaseFlags,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A case file, a checkpoint folder, a hub id or a saved capture.")
    ] = "",
    engine: Annotated[str | None, option("--engine", "NAME", "The engine or setup. Default: the only one.")] = None,
    over: Annotated[str, option("--over", "layers|args|versions", "What to search. Default: layers.")] = "layers",
    good: Annotated[str | None, option("--good", "NAME|VERSION", "A setup or release without the fault.")] = None,
    bad: Annotated[
        str | None,
        option("--bad", "NAME|VERSION", "A faulty setup or release. With --git-bisect: a bad commit's report.json."),
    ] = None,
    git_bisect: Annotated[
        bool, typer.Option("--git-bisect", help="Run once, and exit 0 (good), 1 (bad) or 125 (cannot test).")
    ] = False,
    no_script: Annotated[
        bool, typer.Option("--no-script", help="Skip the stand-alone script, which takes a cold start of the engine.")
    ] = False,
    out: Out = None,
    verbose: Verbose = False,
) -> None:
    """Narrow a divergence down to one operation, confirm the cause, and write a small reproduction.

    Exit codes are the same as for run. To resume an interrupted search, repeat the command with the same --out.
    """
    # Imported here, so that --help stays quick.
    from difftest.bisect.command import Bisection, Request
    from difftest.bisect.git import CANNOT_TEST
    from difftest.cli.console import Console
    from difftest.report.secrets import Secrets

    request = Request(
        target=target, engine=engine, over=over, good=good, bad=bad, git_bisect=git_bisect, script=not no_script
    )
    with Console(Secrets([]), verbose=verbose) as console:
        try:
            bisection = Bisection(request, flags.overrides(), flags.options(), out)
            console.secrets = bisection.writer.secrets
            code = bisection.run(console)
        except Exception as error:
            console.error(error)
            # git bisect treats every other code from 1 to 127 as "bad".
            code = CANNOT_TEST if git_bisect else int(exit_code_of(error))
    raise typer.Exit(code)
