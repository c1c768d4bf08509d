"""``python -m benchmarks.mutation``: screen mutants for silent ones, or score difftest on a list of those."""

from __future__ import annotations

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.mutation import scoring, screening, tables
from benchmarks.mutation.components import ENGINES
from benchmarks.mutation.results import SILENT, Log, Scored, Screened
from difftest.errors import DifftestError
from difftest.trace.effort import EFFORTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutation", description=__doc__)
    phases = parser.add_subparsers(required=True)
    screen = phases.add_parser("screen", help="find silent mutants, and write their list")
    screen.set_defaults(phase=_screen)
    screen.add_argument("seed", type=int, help="0 is for tuning, and shares no line with another seed")
    screen.add_argument("--quota", type=int, default=11, help="silent mutants for each component of each engine")
    screen.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    score = phases.add_parser("score", help="run difftest on a list of silent mutants")
    score.set_defaults(phase=_score)
    score.add_argument("list", type=Path, help="such as reports/mutation/seed-1.jsonl")
    score.add_argument("ids", nargs="*", default=["*"], help="globs, such as 'vllm/v1/core/*'")
    score.add_argument("--effort", choices=EFFORTS, default="standard")
    score.add_argument("--timeout", type=int, default=120, help="seconds for each engine's run")
    score.add_argument("--again", action="store_true", help="repeat the runs that have a result")
    for phase in (screen, score):
        phase.add_argument("--out", type=Path, default=Path("reports/mutation"), help="folder for results and logs")
    options = parser.parse_args()
    if options.phase is _score and not options.list.is_file():
        parser.error(f"{options.list} is not a file. The screen command writes a list of silent mutants.")
    try:
        options.phase(options)
    except DifftestError as error:
        sys.exit(str(error))


def _screen(options: argparse.Namespace) -> None:
    log = Log(options.out / f"screened-{options.seed}.jsonl", Screened)
    for engine in options.engines:
        for entry in screening.screen(engine, options.seed, options.quota, log, options.out):
            print(f"{engine}, {entry.component}: {entry.outcome}", file=sys.stderr)  # a held-out mutant stays unseen
    (path := options.out / f"seed-{options.seed}.jsonl").unlink(missing_ok=True)
    silent = Log(path, Screened)
    for entry in (entry for entry in log.by_id.values() if entry.outcome == SILENT):
        silent.add(entry)
    print(f"{tables.screening(log.by_id.values())}\n\nThe silent mutants are listed in {path}")


def _score(options: argparse.Namespace) -> None:
    silent = list(Log(options.list, Screened).by_id.values())
    log = Log(options.out / f"scored-{options.list.stem}-{options.effort}.jsonl", Scored)
    todo = [
        entry
        for entry in silent
        if (options.again or entry.id not in log.by_id) and any(fnmatchcase(entry.id, glob) for glob in options.ids)
    ]
    for scored in scoring.score(todo, log, options.out, effort=options.effort, timeout=options.timeout):
        print(f"{scored.id}: {scored.result.verdict}", file=sys.stderr)
    print(tables.scoring(silent, log.by_id))


if __name__ == "__main__":
    main()
