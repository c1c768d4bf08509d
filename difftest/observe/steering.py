"""Build the logits of a steered request. The engine and the oracle both call this, so the logits need not be stored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from difftest.trace.sampling import Steering

_OUT_OF_REACH = 20.0


def steered(steering: Steering, step: int, width: int, special: Sequence[int]) -> torch.Tensor:
    """Return the logits [width] for output token `step`, in float32."""
    # NumPy keeps this generator's stream the same in every release, and the two sides may have different ones.
    row = steering.mean + steering.spread * np.roll(_noise(width), 131 * steering.seed + 17 * step)
    row[[token for token in special if token < width]] = steering.mean - _OUT_OF_REACH
    for level in steering.steps[step % len(steering.steps)] if steering.steps else ():
        row[[token for token in level.tokens if token < width]] = level.logit
    return torch.from_numpy(row.astype(np.float32))


@lru_cache(maxsize=1)
def _noise(width: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal(width)
