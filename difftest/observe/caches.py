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
from difftest.trace.capture import CROSS_KINDS, CacheShape
from difftest.trace.rounding import QuantisedCache


@dataclass(frozen=True)
class CacheRead:
    """One layer's cached values of one kind, for one request."""

    layer: int
    kind: str
    values: torch.Tensor
    """Rows [tokens, heads, width] for the request's last `tokens` positions, or a state in the engine's layout.

    For cross-attention, the rows of all the encoder's frames.
    """
    rows: bool = True
    """Whether `values` holds one row per token rather than a state."""


class CacheLayout:
    """The base of an engine's cache reader: what it finds out about the caches right after allocation."""

    def __init__(self) -> None:
        self.backend: str | None = None
        self.shapes: list[CacheShape] = []
        self.gaps: list[Gap] = []
        self.quantised: list[QuantisedCache] = []
        """The caches that are read as dequantised values."""
        self.blind: dict[str, str] = {}
        """The engine's module -> why its output cannot be held to the rounding baseline."""

    def leave_out_quantised(self, module: str) -> None:
        self.blind[module] = reason = "The K/V cache is quantised in a format that the replay does not model."
        self.gaps.append(Gap(stage=Stage.CACHE, reason=reason))


class CacheRecorder:
    """A recorder that stores each cache row when it is new and whenever it changes, to catch later corruption."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int, str], tuple[int, torch.Tensor]] = {}

    def record(self, step: Step, index: int, reads: Iterable[CacheRead]) -> None:
        span = step.spans[index]
        for read in reads:
            end = len(read.values) if read.kind in CROSS_KINDS else span.start + len(span.ids)
            key, values = keys.join(keys.CACHE, index, read.layer, read.kind), snapshot(read.values)
            last = end - 1 if span.parents is None else span.start - 1  # see `Probe.record_committed_states`
            positions = torch.arange(end - len(values), end) if read.rows else torch.tensor([last])
            if read.rows:
                fresh = self._fresh((span.input, read.layer, read.kind), end - len(values), values)
                # A preempted request writes the same rows again.
                fresh |= positions >= (end if span.start and read.kind in CROSS_KINDS else span.start)
                if span.parents is not None:  # the drafts' rows are read again once the engine has chosen among them
                    first, prints = self._seen[span.input, read.layer, read.kind]
                    self._seen[span.input, read.layer, read.kind] = first, prints[: max(0, span.start + 1 - first)]
                values, positions = values[fresh], positions[fresh]
            if len(positions):
                step.add(key, values if read.rows else values[None])
                step.add(keys.join(key, "positions"), positions)
                step.flush_if_large()

    def forget(self, input_name: str) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if key[0] != input_name}

    def _fresh(self, key: tuple[str, int, str], first: int, values: torch.Tensor) -> torch.Tensor:
        """Return a mask of the rows that are new or have changed. `first` is the position of the first row."""
        prints = _fingerprints(values)
        fresh = torch.ones(len(values), dtype=torch.bool)
        earlier_first, earlier = self._seen.get(key, (0, prints[:0]))
        if first >= earlier_first:
            shared = earlier[first - earlier_first :][: len(prints)]
            fresh[: len(shared)] = prints[: len(shared)] != shared
        self._seen[key] = first, prints
        return fresh


def _fingerprints(rows: torch.Tensor) -> torch.Tensor:
    """Return an 8-byte hash of each row, to avoid keeping a second copy of the cache.

    The hash covers the row's bits, so a NaN equals itself. It is a sum of 32-bit words times random odd 64-bit numbers,
    which detects every change to one word and misses one in 2**32 of other changes.
    """
    raw = rows.flatten(1).view(torch.uint8)
    words = raw if raw.shape[1] % 4 else raw.view(torch.int32)
    return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), _multipliers(words.shape[1])))


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.frombuffer(random.Random(0).randbytes(8 * count), np.int64) | 1
