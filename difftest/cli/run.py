"""`difftest run`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from difftest.cli.flags import (
    CaseFlags,
    NoCache,
    Out,
    RayFlag,
    Served,
    ShardFlag,
    Targets,
    Verbose,
    option,
    with_case_flags,
)
from difftest.errors import BadUsage

_KEEP = "--keep-tensors"
WatchFlag = Annotated[
    bool, typer.Option("--watch", help="Stay running, and run again when an engine's code, a case or a patch changes.")
]
KeepTensors = Annotated[
    list[str] | None,
    option(_KEEP, "[GLOB]", "Save both sides' tensors for these modules. Repeatable. Default: the first divergence."),
]


class RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give a bare --keep-tensors an empty value. Typer has no option whose value may be left out."""
        words = list(args)
        for at, word in enumerate(args):
            if word == _KEEP and args[at - 1 : at] != ["--prompt"] and not any(map(_is_glob, args[at + 1 : at + 2])):
                words[at] += "="
        return super().parse_args(ctx, words)


def _is_glob(word: str) -> bool:
    """Return whether `word` can be a pattern of module names, and so is neither a flag nor a target."""
    return not (word.startswith("-") or "/" in word or word.endswith((".yaml", ".yml")) or os.path.lexists(word))


@with_case_flags
def run(
    flags: CaseFlags,
    targets: Targets = None,
    out: Out = None,
    served: Served = False,
    no_cache: NoCache = False,
    watch: WatchFlag = False,
    keep_tensors: KeepTensors = None,
    shard: ShardFlag = None,
    ray: RayFlag = None,
    verbose: Verbose = False,
) -> None:
    """Compare engines with transformers, and name the first divergence.

    Exit codes: 0 match, 1 diverged or crashed, 2 bad usage, 3 could not test.
    """
    from difftest.cli.console import Console
    from difftest.cli.watch import run_forever
    from difftest.suite import Suite
    from difftest.watch import Watch

    if ray is not None and (watch or keep_tensors):
        raise BadUsage(f"{'--watch' if watch else _KEEP} works only on this machine. Remove it, or --ray.")
    options = flags.options(served=served, reuse=not (no_cache or watch), keep_tensors=tuple(keep_tensors or ()))

    verbose |= bool(keep_tensors)  # the short view of a match would not say where the tensors are

    def load(folder: Path | None) -> Suite:
        return Suite(targets or [], flags.overrides(), options, folder, shard, ray)

    if watch:
        with Watch(targets or [], options) as watching:
            run_forever(watching, load, out, partial(Console, verbose=verbose))
    suite = load(out)
    with suite.writer as writer, Console(writer.secrets, verbose=verbose) as console:
        try:
            suite.run(console)
        finally:
            console.finish(writer)
    raise typer.Exit(int(suite.failure or writer.exit_code))
