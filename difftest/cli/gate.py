"""`difftest gate`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difftest.cli.flags import CaseFlags, Out, RayFlag, Served, ShardFlag, option, with_case_flags
from difftest.errors import BadUsage, ExitCode

if TYPE_CHECKING:
    from difftest.findings import CaseResult
    from difftest.gate import Baseline
    from difftest.report.results import GateOutcome


@with_case_flags
def gate(
    flags: CaseFlags,
    baseline: Annotated[Path, option("--baseline", "FILE", "The results to hold these against.")],
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="TARGET", help="As for run. With --from, further reports.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Record these results as the baseline.")] = False,
    reports: Annotated[
        list[Path] | None, option("--from", "REPORT...", "Weigh finished runs: each a report.json or its folder.")
    ] = None,
    out: Out = None,
    served: Served = False,
    shard: ShardFlag = None,
    ray: RayFlag = None,
) -> None:
    """Run cases, and fail on what is worse than the baseline.

    Exit codes: 0 nothing is worse, 1 something is, 2 bad usage, 3 could not test.
    """
    from difftest.case import is_case_file
    from difftest.cli.batch import Batch, close
    from difftest.gate import read_baseline, share_of
    from difftest.report.folder import held_folder

    if not targets and not reports:
        raise BadUsage("difftest gate needs a TARGET to run, or --from and the reports of finished runs.")
    if any(is_case_file(baseline.absolute(), Path(target).absolute()) for target in targets or ()):
        raise BadUsage(f"{baseline} would be taken for a case. Name the baseline {baseline.stem}.json.")
    if update and shard is not None and not reports:
        raise BadUsage("--update with --shard would record only a part. Run the shards, then use --update with --from.")
    known = read_baseline(baseline, may_be_new=update)
    with ExitStack() as held:
        if reports:
            if flags != CaseFlags() or served or shard is not None or ray is not None:
                raise BadUsage("--from runs nothing, so it takes only --baseline, --update and --out.")
            results: Sequence[CaseResult] = _finished([*reports, *map(Path, targets or ())])
            folder, mishap, part = held.enter_context(held_folder(out, Path.cwd())), None, None
        else:
            batch = held.enter_context(Batch(targets or [], flags, out, served=served, shard=shard, ray=ray))
            mishap = batch.run()
            folder, results, part = batch.out, batch.results, batch.shard
            known = share_of(known, batch.own, batch.elsewhere)
        outcome = _decide(
            baseline, known, results, mishap, update=update, empty_shard=part is not None and not part.size
        )
        close(folder, results, outcome, part)
    raise typer.Exit(int(outcome.exit_code))


def _finished(paths: list[Path]) -> list["CaseResult"]:
    from difftest.report.json_file import read_part
    from difftest.report.results import merge_reports
    from difftest.report.shards import check_whole

    parts = {path: read_part(path) for path in paths}
    check_whole([(path, shard) for path in paths if (shard := parts[path][1])])
    return merge_reports([(path, results) for path, (results, _) in parts.items()])


def _decide(
    path: Path,
    known: "Baseline",
    results: Sequence["CaseResult"],
    mishap: ExitCode | None,
    *,
    update: bool,
    empty_shard: bool,
) -> "GateOutcome":
    from difftest import gate
    from difftest.report.results import GateOutcome

    changes = gate.weigh(known, results)
    if not update:
        code = gate.exit_code(changes, results, empty_shard=empty_shard)
        return GateOutcome(str(path), mishap or code, "weighed", changes)
    entries = gate.entries_of(results)
    if mishap or not gate.can_be_recorded(entries):
        return GateOutcome(str(path), mishap or ExitCode.COULD_NOT_TEST, "refused", changes)
    gate.write_baseline(path, entries)
    return GateOutcome(str(path), ExitCode.OK, "recorded", gate.accepted(changes))
