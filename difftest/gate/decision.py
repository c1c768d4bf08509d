"""Pass or fail a run against its baseline, or record the run as the new baseline."""

from pathlib import Path

from difftest.errors import ExitCode
from difftest.gate.baseline import Baseline, can_be_recorded, write_baseline
from difftest.gate.changes import accepted, compare, exit_code, still_there
from difftest.gate.entries import entries_of
from difftest.report.results import GateOutcome
from difftest.report.writer import ReportWriter


def decide(path: Path, known: Baseline, run: ReportWriter, failure: ExitCode | None, *, update: bool) -> GateOutcome:
    """Compare the run with the baseline `known`, and with `update`, write the run to `path` as the new baseline.

    `failure` is the exit code of a problem outside the results, if there was one.
    """
    changes, listed = compare(known, run.results), still_there(known, run.results)
    if not update:
        code = failure or exit_code(changes, run.results, empty_shard=run.empty_shard)
        return GateOutcome(str(path), code, "weighed", changes, listed)
    entries = entries_of(run.results)
    if failure or not can_be_recorded(entries):
        return GateOutcome(str(path), failure or ExitCode.COULD_NOT_TEST, "refused", changes, listed)
    write_baseline(path, entries)
    return GateOutcome(str(path), ExitCode.OK, "recorded", accepted(changes), listed)
