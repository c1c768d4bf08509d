"""Time twenty cases of different architectures: with an empty store, unchanged, and with one engine changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.speed import baseline, command
from benchmarks.speed.rows import Row
from difftest.case import load_case, load_targets

_CASES = Path(__file__).parents[2] / "cases"
_NOT_ONLY_TEXT = re.compile("-vl|whisper|-score|-embed|-classify")
_COUNT = 20
_STRIDE = 4
"""The baseline is timed on one case in this many, and scaled. Each case has fresh processes, and is mostly imports."""


def measure(work: Path) -> Iterator[Row]:
    folder, store = work / "cases", work / "store"
    folder.mkdir()
    # Only cases that match on both engines qualify. The baseline only generates from text.
    cases = [load_case(path) for path in sorted((_CASES / "families").glob("*.yaml"))]
    for case in [case for case in cases if not case.expect and not _NOT_ONLY_TEXT.search(case.name)][:_COUNT]:
        content = yaml.safe_load(Path(str(case.source)).read_bytes()) | {"dtype": case.dtypes[0]}
        (folder / f"{case.name}.yaml").write_text(yaml.safe_dump(content | {"effort": "standard"}))
    (folder / "difftest.yaml").write_text("engines: [vllm, sglang]\n")

    first = command.run(folder, work / "first", store)
    again = command.run(folder, work / "again", store)
    changed = command.run(folder, work / "changed", store, "--arg", "vllm.seed=1")
    if changed.captured.count("vllm") != _COUNT:
        raise RuntimeError("A trace of the changed engine was reused.")
    timed = baseline.seconds(baseline.prepare(load_targets([folder])[::_STRIDE], work / "baseline"))
    usual = {engine: _STRIDE * seconds for engine, seconds in timed.items()}

    yield Row(
        work=f"{_COUNT} tiny cases",
        figure=first.seconds,
        against="the baseline",
        baseline=sum(usual.values()),
        unit="s",
        limit=1 / 8,
        detail=command.shares(usual),
    )
    yield Row(
        work="The same again, unchanged",
        figure=again.seconds,
        against="the first run",
        baseline=first.seconds,
        unit="s",
        limit=0.1,
        detail=f"{len(again.captured)} traces captured",
    )
    yield Row(
        work="One engine changed",
        figure=len(changed.captured),
        against="that engine's",
        baseline=_COUNT,
        unit="traces captured",
        limit=1,
        detail=f"{changed.seconds:.0f} s",
    )
