"""Compare the CPU time of a case under each kind of parallelism with that of the same case on one rank."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.cpu_time import cpu_seconds, plain_case
from benchmarks.speed.rows import Row
from difftest.case.model import Tiny
from difftest.runner import Runner, RunOptions

_KEYS = ("pipeline_parallel", "expert_parallel", "data_parallel")


def measure(work: Path) -> Iterator[Row]:
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine in ("vllm", "sglang"):
            model = Tiny(tiny="mixtral", config={"num_hidden_layers": 2})
            plain = plain_case(runner, engine, model)
            baseline = cpu_seconds(runner, plain)
            for key in _KEYS:
                yield Row(
                    work=f"A tiny Mixtral in {engine} with {key}: 2",
                    figure=cpu_seconds(runner, plain.model_copy(update={key: 2})),
                    against="one rank",
                    baseline=baseline,
                    unit="CPU s",
                    limit=2,
                )
