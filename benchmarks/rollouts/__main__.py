"""``python -m benchmarks.rollouts``: run each dump, and print the causes found. Exit with 1 if any are wrong."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks.rollouts.dumps import Dump, dumps, updated
from benchmarks.rollouts.sampling import SOURCES, Source, sample
from difftest.case import load_case
from difftest.findings import Stage, Verdict
from difftest.runner import Runner, RunOptions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"any of {', '.join(s.name for s in SOURCES)}; by default all")
    parser.add_argument("--only", default="", help="run only the dumps whose name has this text")
    parser.add_argument("--out", type=Path, default=Path("reports/rollouts"), help="rollouts in it are used again")
    options = parser.parse_args()
    if unknown := set(options.sources) - {source.name for source in SOURCES}:
        parser.error(f'there is no source "{min(unknown)}".')
    sources = [source for source in SOURCES if source.name in options.sources or not options.sources]
    (work := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    sample(sources, work)
    print("| Sampled by | Dump | Causes found | k3 KL | Rounding's | Right |\n|---|---|---|---|---|---|")
    with Runner(work, RunOptions(reuse=False)) as runner:
        right = [run(runner, s, dump, work) for s in sources for dump in dumps(s, work) if options.only in dump.name]
    print(f"\n{sum(right)} of {len(right)} are right.")
    sys.exit(not all(right))


def run(runner: Runner, source: Source, dump: Dump, work: Path) -> bool:
    model = source.checkpoint(work)
    if dump.update:
        model = updated(model, dump.update, work / f"{model.name}-{dump.update}")
    keys = {"model": str(model), "dtype": source.dtype, "engines": source.engine, "effort": "quick", "paths": []}
    (file := work / "case.yaml").write_text(json.dumps(keys | {"inputs": dump.rows}))
    (result,) = runner.run(load_case(file), source.dtype).engines
    found = {finding.code for finding in result.findings if finding.severity == "error"}
    right = found == dump.causes and result.verdict is (Verdict.DIVERGED if found else Verdict.MATCH)
    parts = result.measures.get(Stage.OUTPUT, {}).get("rollouts", {}).get("parts", {})
    k3 = [str(parts.get(name, {}).get("k3")) for name in ("dump_vs_engine", "rounding")]
    cells = [source.name, dump.name, ", ".join(sorted(found)) or result.reason or "none", *k3, "yes" if right else "no"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return right


if __name__ == "__main__":
    main()
