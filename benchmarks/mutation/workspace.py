"""Find the engines, and write the checkpoints that both phases use."""

from __future__ import annotations

from pathlib import Path

from benchmarks.mutation.components import MODELS
from difftest import environments
from difftest.case import Setup
from difftest.checkpoint import tiny

ROOT = Path(__file__).parents[2]


def checkpoint(out: Path, model: str) -> Path:
    folder = out.absolute() / "checkpoints" / model
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        tiny.build(model, MODELS[model], unfinished := folder.with_suffix(".partial"))
        unfinished.rename(folder)
    return folder


def python(engine: str) -> Path:
    setup = Setup(name=engine, engine=engine)
    return environments.find(setup, consent=lambda question: False, progress=lambda line: None).python
