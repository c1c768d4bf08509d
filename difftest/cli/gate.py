"""`difftest gate`."""

from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.flags import CaseFlags, Out, RayFlag, Served, ShardFlag, Verbose, option, with_case_flags
from difftest.errors import BadUsage


@with_case_flags
def gate(
    flags: CaseFlags,
    baseline: Annotated[Path, option("--baseline", "FILE", "Baseline file to compare the results with.")],
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="TARGET", help="The same as for run. With --from, more reports.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Record these results as the baseline.")] = False,
    reports: Annotated[
        list[Path] | None, option("--from", "REPORT...", "Use finished runs: each a report.json or its folder.")
    ] = None,
    out: Out = None,
    served: Served = False,
    shard: ShardFlag = None,
    ray: RayFlag = None,
    verbose: Verbose = False,
) -> None:
    """Run cases, and fail on any regression from the baseline.

    Exit codes: 0 no regression, 1 regression, 2 bad usage, 3 could not test.
    """
    from difftest.case import is_case_file
    from difftest.cli.console import Console
    from difftest.findings import CaseResult
    from difftest.gate import decide, entries_for_shard, read_baseline
    from difftest.report.json_file import read_reports
    from difftest.report.writer import ReportWriter
    from difftest.suite import Suite

    if not (targets or reports or flags.commands):
        raise BadUsage("difftest gate needs a TARGET to run, or --from and the reports of finished runs.")
    if any(is_case_file(baseline.absolute(), Path(target).absolute()) for target in targets or ()):
        raise BadUsage(f"{baseline} would be read as a case file. Name the baseline {baseline.stem}.json.")
    if update and shard is not None and not reports:
        raise BadUsage("--update with --shard would record only a part. Run the shards, then use --update with --from.")
    known = read_baseline(baseline, may_be_new=update)
    if reports:
        if flags != CaseFlags() or served or shard is not None or ray is not None:
            raise BadUsage("--from runs nothing, so it takes only --baseline, --update and --out.")
        suite, writer = None, ReportWriter(out)
        writer.results = read_reports([*reports, *map(Path, targets or ())])
    else:
        suite = Suite(targets or [], flags.overrides(), flags.options(served=served, gated=True), out, shard, ray)
        writer, known = suite.writer, entries_for_shard(known, suite.own, suite.elsewhere)

    class GateConsole(Console):
        def result(self, result: CaseResult) -> None:
            """Show only the verdicts. The findings come at the end, where the new ones can be put first."""
            self.say(f"{result.id}: " + ", ".join(f"{engine.name} {engine.verdict}" for engine in result.engines))

    with writer, (Console if verbose else GateConsole)(writer.secrets, verbose=verbose) as console:
        if suite:
            suite.run(console)
        writer.gate = decide(baseline, known, writer, suite.failure if suite else None, update=update)
        console.finish(writer)
    raise typer.Exit(int(writer.gate.exit_code))
