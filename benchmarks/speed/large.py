"""Measure the judge's peak memory on a real 3.4 GB checkpoint, with a 1,000-token prompt, on both engines."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.speed import watched
from benchmarks.speed.rows import Row
from difftest.checkpoint.files import fetch, headers

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def measure(work: Path) -> Iterator[Row]:
    in_float32 = 4 * sum(header.size for header in headers(fetch(_MODEL, None)).values())
    case = work / "large.yaml"
    inputs = [{"token_ids": random.Random(0).choices(range(100, 20_000), k=1000)}]
    content = {"model": _MODEL, "engines": ["vllm", "sglang"], "inputs": inputs, "effort": "quick"}
    case.write_text(yaml.safe_dump(content))
    seen = watched.run(case, work / "report")
    estimate = next((line.partition("needs ")[2] for _, line in seen.lines if " of disk" in line), "under 1 GB")
    yield Row(
        work="SmolLM2-1.7B: the judge's peak memory",
        figure=(seen.peaks["reference"] + seen.peaks["driver"]) / 1e9,
        against="its float32 size",
        baseline=in_float32 / 1e9,
        unit="GB",
        limit=0.5,
        detail=f"{seen.when('ended'):.0f} s; took {seen.disk / 1e9:.2f} GB of disk, having estimated {estimate}",
    )
