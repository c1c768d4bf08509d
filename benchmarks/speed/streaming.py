"""Count the bytes that a streamed reference reads from its checkpoint, for few inputs and for many."""

from __future__ import annotations

import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.speed.rows import Row
from difftest.case import load_targets
from difftest.checkpoint.files import fetch
from difftest.runner import Runner, RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import launch_for, start

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_INPUTS = (2, 16)
_LONGEST, _OTHERS = 256, 32
"""The tokens of the first input, and of each other one."""
_STREAMED, _IN_MEMORY = "0.2", "2"
"""Values of DIFFTEST_RESIDENT_GB."""


def measure(work: Path) -> Iterator[Row]:
    size = sum(path.stat().st_size for path in fetch(_MODEL, None).glob("*.safetensors"))
    for count in _INPUTS:
        folder = captured(work / str(count), count)
        streamed = replayed(folder, _STREAMED)
        passes = streamed["calls"] / count
        yield Row(
            work=f"A streamed SmolLM2-135M, {count} inputs: read for each pass",
            figure=streamed["checkpoint"] / passes / 1e6,
            against="the checkpoint",
            baseline=size / 1e6,
            unit="MB",
            limit=1.2,
            detail=f"{passes:g} passes; {streamed['other'] / 1e6:.0f} MB read from the capture and temporary files",
        )
    alone = replayed(folder, _STREAMED, "alone")
    if len({streamed["replay"], alone["replay"], replayed(folder, _IN_MEMORY)["replay"]}) > 1:
        raise RuntimeError("The streamed replay differs from the one in memory.")
    yield Row(
        work="... peak memory",
        figure=streamed["peak"] / 1e6,
        against="one input at a time",
        baseline=alone["peak"] / 1e6,
        unit="MB",
        limit=1,
        detail=f"which reads {alone['checkpoint'] / passes / size:.1f} times the checkpoint for each pass",
    )


def captured(folder: Path, count: int) -> Path:
    """Capture transformers on `count` inputs. Return `folder`, which gets the ``plan`` and the ``capture``."""
    draw = random.Random(0)
    inputs = [{"token_ids": draw.choices(range(100, 20_000), k=_OTHERS if n else _LONGEST)} for n in range(count)]
    content = {"model": _MODEL, "engines": ["hf"], "inputs": inputs, "effort": "quick", "paths": [], "decode_steps": 1}
    folder.mkdir(parents=True)
    (folder / "case.yaml").write_text(yaml.safe_dump(content))
    (case,) = load_targets([str(folder / "case.yaml")])
    with Runner(folder / "report", RunOptions()) as runner:
        reference, (setup,) = ReferenceClient(runner.resources, case, None), case.candidates
        try:
            reference.prepare()
            launch, log = launch_for(reference, setup), folder / "engine.log"
            with start(runner.resources, reference, setup, launch, folder / "capture", log) as engine:
                engine.capture(reference.plan_file)
            if engine.crash is not None:
                raise RuntimeError(engine.crash.exception)
            shutil.copytree(reference.scratch, folder / "plan")
        finally:
            reference.close()
    return folder


def replayed(folder: Path, limit: str, *flags: str) -> dict[str, Any]:
    script = Path(__file__).with_name("streamed_replay.py")
    command = [sys.executable, "-P", script, folder / "plan", folder / "capture"]
    env = os.environ | {"DIFFTEST_RESIDENT_GB": limit, "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([*map(str, command), *flags], env=env, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"The replay ended with {ended.returncode}:\n{ended.stderr}")
    return dict(json.loads(ended.stdout.splitlines()[-1]))
