"""Compare the CPU time of a dump of 16 rollouts of 240 tokens with that of the same model's default case."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.rollouts.scored import scored_rows
from benchmarks.speed.cpu_time import cpu_seconds, plain_case
from benchmarks.speed.rows import Row
from difftest.case import Input
from difftest.checkpoint import tiny
from difftest.runner import Runner, RunOptions


def measure(work: Path) -> Iterator[Row]:
    tiny.build("qwen3", {}, model := work / "model")
    dump = tuple(Input(name=f"rollout-{number}", **row) for number, row in enumerate(scored_rows(model, 16, 240)))
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine in ("vllm", "sglang"):
            plain = plain_case(runner, engine, str(model))
            yield Row(
                work=f"A tiny Qwen3 in {engine} with 16 rollouts of 240 tokens",
                figure=cpu_seconds(runner, plain.model_copy(update={"inputs": dump})),
                against="the default inputs",
                baseline=cpu_seconds(runner, plain),
                unit="CPU s",
                limit=3,
            )
