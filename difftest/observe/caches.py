"""Record an engine's caches at the end of each step, while the request still owns its slots."""

from __future__ import annotations

import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from difftest.findings import Gap, Stage
from difftest.observe.steps import Step, snapshot
from difftest.trace import keys
from difftest.trace.capture import CacheShape


@dataclass(frozen=True)
class CacheRead:
    layer: int
    kind: str
    values: torch.Tensor
    """Rows: [tokens, heads, width], for the request's last `tokens` positions. A state: as the engine holds it."""
    rows: bool = True


class CacheLayout:
    """What an engine's cache reader finds out straight after load."""

    def __init__(self) -> None:
        self.backend: str | None = None
        self.shapes: list[CacheShape] = []
        self.gaps: list[Gap] = []
        self.blind: dict[str, str] = {}

    def leave_out_quantised(self, module: str) -> None:
        self.blind[module] = reason = "The K/V cache is quantised, and the replay does not model that rounding."
        self.gaps.append(Gap(stage=Stage.CACHE, reason=reason))


class CacheRecorder:
    """Stores each row when it is new, and again whenever it changes, since a row can be spoilt after it is written."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int, str], tuple[int, torch.Tensor]] = {}

    def record(self, step: Step, index: int, reads: Iterable[CacheRead]) -> None:
        span = step.spans[index]
        end = span.start + len(span.ids)
        for read in reads:
            key, values = keys.join(keys.CACHE, index, read.layer, read.kind), snapshot(read.values)
            positions = torch.arange(end - len(values), end) if read.rows else torch.tensor([end - 1])
            if read.rows:
                fresh = self._fresh((span.input, read.layer, read.kind), end - len(values), values)
                values, positions = values[fresh], positions[fresh]
            if len(positions):
                step.add(key, values if read.rows else values[None])
                step.add(keys.join(key, "positions"), positions)
                step.flush_if_large()

    def forget(self, input_name: str) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if key[0] != input_name}

    def _fresh(self, key: tuple[str, int, str], first: int, values: torch.Tensor) -> torch.Tensor:
        prints = _fingerprints(values)
        fresh = torch.ones(len(values), dtype=torch.bool)
        earlier_first, earlier = self._seen.get(key, (0, prints[:0]))
        if first >= earlier_first:
            shared = earlier[first - earlier_first :][: len(prints)]
            fresh[: len(shared)] = prints[: len(shared)] != shared
        self._seen[key] = first, prints
        return fresh


def _fingerprints(rows: torch.Tensor) -> torch.Tensor:
    """Eight bytes a row, in place of a second copy of the cache. They are of its bits, as which NaN equals itself.

    A sum of 32-bit words times random 64-bit odd numbers misses no change of one word, and one in 2**32 of the rest.
    """
    raw = rows.flatten(1).view(torch.uint8)
    words = raw if raw.shape[1] % 4 else raw.view(torch.int32)
    return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), _multipliers(words.shape[1])))


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.frombuffer(random.Random(0).randbytes(8 * count), np.int64) | 1
