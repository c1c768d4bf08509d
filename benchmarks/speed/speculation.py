"""Compare the CPU time of a case under each method of speculation with that of the same case without."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.cpu_time import cpu_seconds, plain_case
from benchmarks.speed.rows import Row
from difftest.case.model import Speculative, Tiny
from difftest.runner import Runner, RunOptions
from difftest.trace.speculation import Method

_METHODS: dict[str, tuple[Method, ...]] = {"qwen3": ("ngram", "draft", "eagle", "eagle3"), "deepseek_v3": ("mtp",)}


def measure(work: Path) -> Iterator[Row]:
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine in ("vllm", "sglang"):
            for family, methods in _METHODS.items():
                plain = plain_case(runner, engine, Tiny(tiny=family))
                baseline = cpu_seconds(runner, plain)
                for method in methods:
                    yield Row(
                        work=f"A tiny {family} in {engine} with speculative: {method}",
                        figure=cpu_seconds(
                            runner, plain.model_copy(update={"speculative": Speculative(method=method)})
                        ),
                        against="no speculation",
                        baseline=baseline,
                        unit="CPU s",
                        limit=2,
                    )
