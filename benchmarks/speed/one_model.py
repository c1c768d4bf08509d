"""Time all stages on a real model that is already downloaded, with an empty store."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.speed import baseline, command
from benchmarks.speed.rows import Row
from difftest.case import load_case

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(work: Path) -> Iterator[Row]:
    case, prompt = work / "smollm2.yaml", random.Random(0).choices(range(100, 20_000), k=128)
    content = {"model": _MODEL, "engines": ["vllm", "sglang"], "inputs": [{"token_ids": prompt}], "decode_steps": 8}
    case.write_text(yaml.safe_dump(content))
    usual = baseline.seconds(baseline.prepare([load_case(case)], work / "baseline"))
    ours = command.run(case, work / "report", work / "store")
    yield Row(
        work="SmolLM2-135M, 128 tokens and 8 decode steps",
        figure=ours.seconds,
        against="the baseline",
        baseline=sum(usual.values()),
        unit="s",
        limit=1,
        detail=command.shares(usual),
    )
