"""Scale the tokens and the layers tenfold, on a narrow Llama in vLLM, where most of the work is difftest's."""

from __future__ import annotations

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.speed import watched
from benchmarks.speed.rows import Row
from difftest.checkpoint import tiny
from difftest.checkpoint.files import read_config

_LAYERS, _TOKENS, _REPEATS = 8, 400, 3


@dataclass(frozen=True)
class _Overhead:
    seconds: float
    megabytes: float
    engine_megabytes: float
    """The peak memory of the engine's process, including the model, its cache and the capture."""


def measure(work: Path) -> Iterator[Row]:
    small = _overhead(work, _LAYERS, _TOKENS)
    for more, layers, tokens in (("tokens", _LAYERS, 10 * _TOKENS), ("layers", 10 * _LAYERS, _TOKENS)):
        large, against = _overhead(work, layers, tokens), f"{_LAYERS} layers and {_TOKENS} tokens"
        name = f"10 times the {more}: own"
        yield Row(
            work=f"{name} time", figure=large.seconds, against=against, baseline=small.seconds, unit="s", limit=12
        )
        yield Row(
            work=f"{name} memory",
            figure=large.megabytes,
            against=against,
            baseline=small.megabytes,
            unit="MB",
            limit=1.5,
            detail=f"vLLM's whole process: {large.engine_megabytes:.0f} MB against {small.engine_megabytes:.0f}",
        )


def _overhead(work: Path, layers: int, tokens: int) -> _Overhead:
    """Return difftest's overhead: the best of a few runs, minus the time and memory of the model itself."""
    model, case = work / f"llama-{layers}", work / f"{layers}-{tokens}.yaml"
    if not model.exists():
        tiny.build("llama", {"num_hidden_layers": layers, "max_position_embeddings": 16 * _TOKENS}, model)
    ids = random.Random(0).choices(range(10, read_config(model)["vocab_size"]), k=tokens)
    content = {"model": str(model), "dtype": "bfloat16", "engines": ["vllm"], "inputs": [{"token_ids": ids}]}
    case.write_text(yaml.safe_dump(content | {"paths": [], "effort": "quick"}))
    runs = [watched.run(case, case.with_suffix("")) for _ in range(_REPEATS)]
    command = [sys.executable, "-m", f"{__package__}.model_alone", str(model), str(tokens)]
    needs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    # The engine makes one pass. The reference makes two in each dtype: alone, and with the engine's values substituted.
    passes = 3 * needs["bfloat16"] + 2 * needs["float32"]
    return _Overhead(
        seconds=min(map(_seconds, runs)) - passes,
        megabytes=(min(run.peaks["driver"] + run.peaks["reference"] for run in runs) - needs["bytes"]) / 1e6,
        engine_megabytes=min(run.peaks["vllm"] for run in runs) / 1e6,
    )


def _seconds(run: watched.Watched) -> float:
    """Return the run's time without imports and engine start-up, which are constant and would lower the ratio."""
    return run.when(": starting") - run.when(": reference pass") + run.when("ended") - run.when(": running")
