"""Compare the CPU time of a case with two LoRA adapters with that of the same case without."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.cpu_time import cpu_seconds, plain_case
from benchmarks.speed.rows import Row
from difftest.case.model import Lora, Tiny
from difftest.runner import Runner, RunOptions

_ADAPTERS = (Lora(name="a", tiny={}), Lora(name="b", tiny={"r": 16}))


def measure(work: Path) -> Iterator[Row]:
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine in ("vllm", "sglang"):
            plain = plain_case(runner, engine, Tiny(tiny="qwen3"))
            yield Row(
                work=f"A tiny Qwen3 in {engine} with two LoRA adapters",
                figure=cpu_seconds(runner, plain.model_copy(update={"lora": _ADAPTERS})),
                against="no adapter",
                baseline=cpu_seconds(runner, plain),
                unit="CPU s",
                limit=2,
            )
