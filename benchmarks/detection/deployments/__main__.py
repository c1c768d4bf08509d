"""``python -m benchmarks.detection.deployments``: execute the runs that have no result yet, and print a table."""

from __future__ import annotations

import argparse
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.detection.deployments.cases import FAULTS, SEEDS, Deployments
from benchmarks.detection.faults import ENGINES
from benchmarks.detection.results import Result, Results
from benchmarks.detection.tables import table
from difftest.runner import Runner
from difftest.trace.effort import EFFORTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection.deployments", description=__doc__)
    parser.add_argument("runs", nargs="*", default=["*"], help="globs, such as 'seed*/vllm' or 'argument_lost/*'")
    parser.add_argument("--out", type=Path, default=Path("reports/deployments"), help="folder for results and logs")
    parser.add_argument("--again", action="store_true", help="repeat the runs that have a result")
    parser.add_argument("--effort", choices=EFFORTS, default="standard", help="of the clean runs")
    options = parser.parse_args()
    results, cases = Results(options.out / "results.jsonl"), Deployments(options.out, options.effort)
    subjects = {f"seed{seed}": (partial(cases.seeded, seed), "None", "match") for seed in SEEDS}
    subjects |= {fault.name: (partial(cases.faulty, fault), fault.what, fault.code) for fault in FAULTS}
    subjects["combined"] = (partial(cases.combined), "None", "match, or an error that names what the engine refuses")
    with Runner(options.out) as runner:
        for run in (f"{name}/{engine}" for name in subjects for engine in ENGINES):
            if (options.again or run not in results.by_id) and any(fnmatchcase(run, glob) for glob in options.runs):
                name, engine = run.split("/")
                case = subjects[name][0](engine)
                result = runner.run(case, case.dtypes[0])
                results.add(Result.of(run, name, str(result.dtype), result.engines[0]))
                print(f"{run}: {_outcome(results.by_id[run])}", file=sys.stderr)
    rows = [
        [name, what, expected, *(_outcome(results.by_id.get(f"{name}/{engine}")) for engine in ENGINES)]
        for name, (_, what, expected) in subjects.items()
    ]
    print(table(["Run", "Fault", "Expected", *ENGINES], rows))


def _outcome(result: Result | None) -> str:
    if result is None:
        return "not run"
    return ", ".join(cause.code for cause in result.causes) or str(result.verdict)


if __name__ == "__main__":
    main()
