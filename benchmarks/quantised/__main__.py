"""``python -m benchmarks.quantised``: execute the runs that have no result yet, and print the table."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.detection.results import Result, Results
from benchmarks.quantised import sweep
from benchmarks.quantised.schemes import SCHEMES
from difftest.findings import Verdict
from difftest.runner import Runner


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parser.add_argument("runs", nargs="*", default=["*"], help="globs of KIND/SCHEME/EFFORT/SEED/ENGINE: 'clean/awq/*'")
    parser.add_argument(
        "--out", type=Path, default=Path("reports/quantised"), help="folder for results, cases and logs"
    )
    parser.add_argument("--again", action="store_true", help="repeat the runs that have a result")
    options = parser.parse_args()
    results, workspace = Results(options.out / "results.jsonl"), sweep.QuantisedWorkspace(options.out)
    with Runner(options.out) as runner:
        for run in sweep.runs():
            if (options.again or run.id not in results.by_id) and any(fnmatchcase(run.id, one) for one in options.runs):
                results.add(result := workspace.execute(runner, run))
                print(f"{run.id}: {result.verdict} {result.reason or ''}", file=sys.stderr)
    print(table(results.by_id))


def table(results: Mapping[str, Result]) -> str:
    lines = [
        "| Scheme | Engines | Clean matches | At standard effort | Largest margin | Faults placed | Other blame |",
        "|---|---|---|---|---|---|---|",
    ]
    done = [(run, results[run.id]) for run in sweep.runs() if run.id in results]
    for name, scheme in SCHEMES.items():
        clean = [(run, result) for run, result in done if (run.scheme, run.kind) == (name, "clean")]
        blamed = [sweep.blamed(result) for run, result in done if (run.scheme, run.kind) == (name, "faults")]
        matched, planted = [run for run, result in clean if result.verdict is Verdict.MATCH], set(scheme.faults)
        cells = [
            f"`{name}`",
            "both" if len(scheme.engines) > 1 else scheme.engines[0],
            f"{len(matched)} of {len(clean)}",
            sum(run.effort == "standard" for run in matched),
            f"{max((sweep.margin(result) for _, result in clean), default=0):.2f}",
            f"{sum(len(found & planted) for found in blamed)} of {len(blamed) * len(planted)}",
            sum(len(found - planted) for found in blamed),
        ]
        lines += [f"| {' | '.join(map(str, cells))} |"] if clean or blamed else []
    return "\n".join(lines)


if __name__ == "__main__":
    main()
