"""`difftest run`."""

import typer

from difftest.cli.flags import CaseFlags, NoCache, Out, Served, Targets, with_case_flags


@with_case_flags
def run(targets: Targets, flags: CaseFlags, out: Out = None, served: Served = False, no_cache: NoCache = False) -> None:
    """Compare engines with transformers, and name the first divergence.

    Exit codes: 0 match, 1 diverged or crashed, 2 bad usage, 3 could not test.
    """
    from difftest.cli.batch import Batch, close
    from difftest.findings import exit_code

    batch = Batch(targets, flags, out, served=served, reuse=not no_cache)
    try:
        mishap = batch.run()
    finally:
        close(batch.out, batch.results)
    raise typer.Exit(int(mishap or exit_code(batch.results)))
