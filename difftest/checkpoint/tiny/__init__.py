"""Small checkpoints with seeded random weights. Importing this package imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def build(model_type: str, config: dict[str, Any], out: Path) -> None:
    """Write a small checkpoint of a transformers architecture, offline. ``config`` wins over every default."""
    from difftest.checkpoint.tiny.fresh import write

    write(model_type, config, out)
