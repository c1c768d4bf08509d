"""Hold weights that have been read, as the checkpoint stores them, so that they are not read again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from difftest.reference.offload.sources import Computed, Source, Stored


@dataclass
class Shelf:
    """The memory of one device in which weights stay for as long as the reference does."""

    device: torch.device
    room: int
    tensors: dict[Stored, torch.Tensor] = field(default_factory=dict)


class WeightCache:
    """The weights that are kept on GPUs, and those of the layer that is running. Both dtypes' models share them."""

    def __init__(self, shelves: Sequence[Shelf] = (), layer: int = 0, computed: int = 0) -> None:
        """The first shelf is on the device that computes.

        Up to `layer` bytes are held for one layer. Of those, `computed` may be computed values, which are several times
        the size of what they are computed from.
        """
        self.shelves = shelves
        self._limits = layer, min(computed, layer // 2)
        self._room = self._computed_room = 0
        self._held: dict[Source, torch.Tensor] = {}
        self._latest: dict[Source, torch.Tensor] = {}
        """The values that were computed last. A weight may be read in many pieces."""

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold what is read in this block until its end, as far as there is room."""
        self._room, self._computed_room = self._limits
        try:
            yield
        finally:
            self._room = self._computed_room = 0
            self._held, self._latest = {}, {}

    def computed(self, source: Computed, device: torch.device) -> torch.Tensor:
        if (values := self._held.get(source, self._latest.get(source))) is None:
            self._latest = {}
            values = source.compute(device)
            self._latest = {source: values}
            if source.nbytes <= min(self._room, self._computed_room):
                self._held[source] = values
                self._room, self._computed_room = self._room - source.nbytes, self._computed_room - source.nbytes
        return values

    def stored(self, source: Stored, start: int, count: int, device: torch.device) -> torch.Tensor | None:
        """Return `count` elements from `start`, on any device, or None if there is no room to hold them."""
        shelf = self._shelf_of(source)
        kept = None if shelf is None else shelf.tensors[source][start : start + count]
        if shelf is not None and shelf is self.shelves[0]:
            return kept
        # Only the part that is used is held: some rows of an embedding, or some experts.
        if (part := source.cut(start, count)) not in self._held and part.nbytes <= self._room:
            self._held[part] = part.read(device) if kept is None else kept.to(device)
            self._room -= part.nbytes
        return self._held.get(part, kept)

    def _shelf_of(self, source: Stored) -> Shelf | None:
        """Return the shelf that has `source`, after reading it onto the first with room if none has."""
        if found := next((shelf for shelf in self.shelves if source in shelf.tensors), None):
            return found
        if found := next((shelf for shelf in self.shelves if source.nbytes <= shelf.room), None):
            found.tensors[source] = source.read(found.device)
            found.room -= source.nbytes
        return found
