"""`difftest run`."""

import typer

from difftest.cli.flags import CaseFlags, NoCache, Out, RayFlag, Served, ShardFlag, Targets, with_case_flags


@with_case_flags
def run(
    targets: Targets,
    flags: CaseFlags,
    out: Out = None,
    served: Served = False,
    no_cache: NoCache = False,
    shard: ShardFlag = None,
    ray: RayFlag = None,
) -> None:
    """Compare engines with transformers, and name the first divergence.

    Exit codes: 0 match, 1 diverged or crashed, 2 bad usage, 3 could not test.
    """
    from difftest.cli.console import Console
    from difftest.suite import Suite

    suite = Suite(targets, flags.overrides(), flags.options(served=served, reuse=not no_cache), out, shard, ray)
    with suite.writer as writer, Console(writer.secrets) as console:
        try:
            suite.run(console)
        finally:
            console.finish(writer)
    raise typer.Exit(int(suite.failure or writer.exit_code))
