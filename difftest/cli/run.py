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
    from difftest.cli.batch import Batch, close, outcome_of

    with Batch(targets, flags, out, served=served, reuse=not no_cache, shard=shard, ray=ray) as batch:
        try:
            mishap = batch.run()
        finally:
            close(batch.out, batch.results, shard=batch.shard)
    raise typer.Exit(int(mishap or outcome_of(batch.results, batch.shard)))
