"""The patch that plants the doctor's fault. An engine loads this file by its path."""

from typing import Any

LAYER = 1


def apply(model: Any) -> None:
    """Make one MLP's output 10% too large."""
    mlp = model.model.layers[LAYER].mlp
    original = mlp.forward
    mlp.forward = lambda *args, **kwargs: original(*args, **kwargs) * 1.1
