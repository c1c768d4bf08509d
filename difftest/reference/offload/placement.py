"""Decide where a reference's weights are kept. This is arithmetic only: `limit` measures the model and the machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from difftest.trace.budget import in_gigabytes

_WORKING_SHARE, _LEAST_WORKING = 0.2, 4 * 10**9
"""What the first GPU, which computes, keeps free for activations and for the weight that is being converted."""
_SHARE_OF_OTHERS = 0.9
_LAYER_SHARE_WHEN_SPREAD = 0.25
"""The part of the first GPU's room that is left for a copy of the layer that is running."""
_SHARE_OF_HOST = 1 / 3


@dataclass(frozen=True)
class Placement:
    kind: Literal["memory", "gpu", "spread", "streamed"]
    """With "memory" the weights are ordinary parameters. Otherwise they are converted for each operation."""
    kept: tuple[int, ...] = ()
    """For each GPU, the bytes of the checkpoint that may stay on it."""
    layer: int = 0
    """The bytes that may be held, on the device that computes, while every input runs one layer."""

    @property
    def by_layer(self) -> bool:
        """Whether a weight is costly to fetch, so that the inputs run a layer at a time."""
        return self.kind in ("spread", "streamed")

    def __str__(self) -> str:
        return {
            "memory": "The reference's weights are in memory.",
            "gpu": "The reference's weights stay on the first GPU, as the checkpoint stores them.",
            "spread": f"The reference's weights are spread over up to {len(self.kept)} GPUs. The first one computes.",
            "streamed": f"The reference's weights are streamed, holding up to {in_gigabytes(self.layer)} of a layer.",
        }[self.kind]


def choose(*, float32: int, stored: int, limit: int, limit_is_set: bool, host: int, gpus: Sequence[int]) -> Placement:
    """Return the fastest placement that fits. All sizes are in bytes.

    `float32` and `stored` are the model's sizes in float32 and in its files. `limit` is the largest float32 size for
    ordinary parameters. Above a limit that the user has set, the model is streamed. `host` and `gpus` are free memory.
    """
    if float32 <= limit:
        return Placement("memory")
    if not gpus:
        return Placement("streamed", layer=int(host * _SHARE_OF_HOST))
    room = max(0, gpus[0] - max(_LEAST_WORKING, int(gpus[0] * _WORKING_SHARE)))
    layer = int(room * _LAYER_SHARE_WHEN_SPREAD)
    spread = (room - layer, *(int(free * _SHARE_OF_OTHERS) for free in gpus[1:]))
    if not limit_is_set and stored <= room:
        return Placement("gpu", kept=(room,))
    if not limit_is_set and stored <= sum(spread):
        return Placement("spread", kept=spread, layer=layer)
    return Placement("streamed", layer=room)
