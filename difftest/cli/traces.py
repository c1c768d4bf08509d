"""`difftest capture` and `difftest compare`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.flags import CaseFlags, Out, ShardFlag, Targets, with_case_flags


@with_case_flags
def capture(targets: Targets, flags: CaseFlags, out: Out = None, shard: ShardFlag = None) -> None:
    """Run cases and save their traces, for difftest compare to judge on any machine.

    Exit codes: 0 all were captured, whatever they show; 2 bad usage; 3 could not capture.
    """
    from difftest.cli.capturing import Capturing

    with Capturing(targets, flags, out, shard=shard) as batch:
        raise typer.Exit(int(batch.capture()))


def compare(
    folder: Annotated[Path, typer.Argument(metavar="CAPTURE", help="The folder that difftest capture wrote.")],
    out: Out = None,
) -> None:
    """Judge saved traces. Needs no checkpoint, engine or GPU.

    Exit codes are those of run. A damaged capture is 3.
    """
    from difftest.cli.batch import close, outcome_of
    from difftest.judge import saved
    from difftest.report.folder import held_folder
    from difftest.report.results import with_arguments
    from difftest.report.screen import Screen
    from difftest.report.shards import Shard
    from difftest.report.terminal import case_view

    results = [with_arguments(saved.judge(case, folder), case.arguments) for case in saved.load(folder)]
    shard = saved.shard_of(folder, Shard)
    stdout = Screen(sys.stdout)
    with held_folder(out, Path.cwd()) as reports:
        for result in results:
            stdout.show(case_view(result, unicode=stdout.unicode))
        close(reports, results, shard=shard)
    raise typer.Exit(int(outcome_of(results, shard)))
