"""`difftest capture` and `difftest compare`."""

from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.flags import CaseFlags, Out, ShardFlag, Targets, Verbose, with_case_flags


@with_case_flags
def capture(flags: CaseFlags, targets: Targets = None, out: Out = None, shard: ShardFlag = None) -> None:
    """Run cases and save their traces, for difftest compare to judge on any machine.

    Exit codes: 0 all were captured, even if they diverge; 2 bad usage; 3 could not capture.
    """
    from difftest.case.text_file import shown
    from difftest.cli.console import Console
    from difftest.report import shell
    from difftest.suite import Suite

    suite = Suite(targets or [], flags.overrides(), flags.options(), out, shard)
    with suite.writer as writer, Console(writer.secrets) as console:
        if suite.capture(console):
            console.say(f"Judge it, here or elsewhere:  {shell.join(['difftest', 'compare', shown(writer.folder)])}")
    raise typer.Exit(int(suite.failure or 0))


def compare(
    folder: Annotated[Path, typer.Argument(metavar="CAPTURE", help="The folder that difftest capture wrote.")],
    out: Out = None,
    verbose: Verbose = False,
) -> None:
    """Judge saved traces. Needs no checkpoint, engine or GPU.

    Exit codes are the same as for run. A damaged capture gives 3.
    """
    from difftest.cli.console import Console
    from difftest.suite import judge_capture

    with judge_capture(folder, out) as writer, Console(writer.secrets, verbose=verbose) as console:
        for result in writer.results:
            console.result(result)
        console.finish(writer)
    raise typer.Exit(int(writer.exit_code))
