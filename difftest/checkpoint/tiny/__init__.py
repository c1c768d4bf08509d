"""Small checkpoints with seeded random weights. Importing this package imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from difftest.errors import BadUsage
from difftest.trace.task import Task


def build(model_type: str, config: dict[str, Any], out: Path, task: Task = "generate") -> None:
    """Write a small checkpoint of a transformers architecture, offline. ``config`` overrides every default."""
    from difftest.checkpoint.tiny.from_model_type import write

    write(model_type, config, out, task)


def shrink(model: str, out: Path) -> list[str]:
    """Write a small checkpoint with the layout of a folder or hub checkpoint, from its config and headers.

    Returns notes on what was not kept.
    """
    from difftest.checkpoint.contents import read_contents

    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadUsage(f"{out} already exists and is not an empty folder. Name a new one.")
    contents = read_contents(model)
    from difftest.checkpoint.tiny.from_checkpoint import write

    return write(contents, out)
