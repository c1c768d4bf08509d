"""Compare the CPU time of a pasted launch line, whose server is tested too, with that of a plain case."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.detection.deployments.checkpoint import PARSERS, make_chat_model
from benchmarks.speed.cpu_time import cpu_seconds
from benchmarks.speed.rows import Row
from difftest.case import Overrides, load_targets
from difftest.checkpoint import tiny
from difftest.runner import Runner, RunOptions


def measure(work: Path) -> Iterator[Row]:
    tiny.build("qwen3", {}, model := work / "model")
    make_chat_model(model)
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine, parsers in PARSERS.items():
            (pasted,) = load_targets([model], Overrides(commands=[f"{engine} serve {parsers}"]))
            (plain,) = load_targets([model], Overrides(engines=[engine]))
            cpu_seconds(runner, pasted.model_copy(update={"effort": "quick"}))  # this imports the engine
            yield Row(
                work=f"A tiny Qwen3 in {engine}, from a launch line with both parsers",
                figure=cpu_seconds(runner, pasted),
                against="a plain case",
                baseline=cpu_seconds(runner, plain),
                unit="CPU s",
                limit=2,
            )
