"""``python -m benchmarks.speed``: measure both sides of each target, and print the table. Keep the machine idle."""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.rows import Row, table

_PARTS = (
    "one_model",
    "many_cases",
    "editing",
    "judging",
    "scaling",
    "starting",
    "large",
    "streaming",
    "lora",
    "parallel",
    "deployment",
    "speculation",
    "rollouts",
    "hunt",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("reports"), help="parent folder for the cases and logs")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in _PARTS]:
        parser.error(f'there is no part "{unknown[0]}". The parts are {", ".join(_PARTS)}.')
    options.out.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="speed-", dir=options.out)).absolute()
    rows: list[Row] = []
    try:
        for part in dict.fromkeys(options.parts or _PARTS):
            print(f"Measuring {part} in {work / part}", file=sys.stderr)
            (work / part).mkdir()
            rows += importlib.import_module(f"{__package__}.{part}").measure(work / part)
            (work / "table.md").write_text(table(rows) + "\n")
    finally:
        print(table(rows))
    sys.exit(not all(row.met for row in rows))


if __name__ == "__main__":
    main()
