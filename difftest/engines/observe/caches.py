"""Record an engine's caches at the end of each step, while the request still owns its slots."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from difftest.engines.observe.steps import Step, snapshot
from difftest.findings import Gap, Stage
from difftest.trace.capture import CacheShape

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
            key, values = f"cache|{index}|{read.layer}|{read.kind}", snapshot(read.values)
            positions = torch.arange(end - len(values), end) if read.rows else torch.tensor([end - 1])
            if read.rows:
                fresh = self._fresh((span.input, read.layer, read.kind), end - len(values), values)
                values, positions = values[fresh], positions[fresh]
            step.add(key, values if read.rows else values[None])
            step.add(f"{key}|positions", positions)

    def forget(self, input_name: str) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if key[0] != input_name}

    def _fresh(self, key: tuple[str, int, str], first: int, values: torch.Tensor) -> torch.Tensor:
        bits = values.view(_BITS[values.itemsize]).flatten(1)  # as bits, NaN equals itself
        fresh = torch.ones(len(values), dtype=torch.bool)
        earlier_first, earlier = self._seen.get(key, (0, bits[:0]))
        if first >= earlier_first:
            shared = earlier[first - earlier_first :][: len(bits)]
            fresh[: len(shared)] = (bits[: len(shared)] != shared).any(1)
        self._seen[key] = first, bits
        return fresh
