"""``python -m benchmarks.detection``: execute the runs that have no result yet, and print the tables."""

from __future__ import annotations

import argparse
import sys
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from benchmarks.detection import clean, runs, tables
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.results import Results
from benchmarks.detection.workspace import Workspace
from difftest.runner import Runner
from difftest.trace.effort import EFFORTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("runs", nargs="*", default=["*"], help="globs, such as 'fault/*/bfloat16/*' or 'clean/opt/*'")
    parser.add_argument(
        "--out", type=Path, default=Path("reports/detection"), help="folder for results, cases and logs"
    )
    parser.add_argument("--again", action="store_true", help="repeat the runs that have a result")
    parser.add_argument("--effort", choices=EFFORTS, default="standard", help="give each effort its own --out")
    options = parser.parse_args()
    results, workspace = Results(options.out / "results.jsonl"), Workspace(options.out, options.effort)

    def wanted(run: str) -> bool:
        return (options.again or run not in results.by_id) and any(fnmatchcase(run, glob) for glob in options.runs)

    with Runner(options.out) as runner:
        planted = runs.planted(runner, workspace, FAULTS, wanted)
        for result in chain(planted, runs.clean(runner, workspace, clean.cases(), wanted)):
            results.add(result)
            print(f"{result.id}: {result.verdict}", file=sys.stderr)
    print(tables.render(results.by_id))


if __name__ == "__main__":
    main()
