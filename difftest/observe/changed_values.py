"""Keep the values of weights that changed after loading, so that the reference can be given the same ones."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_MAX_BYTES = 64 << 20
"""The most that one rank keeps. A loader that damages every weight must not copy the model."""


class ChangedValues:
    """One rank's changed weights, each stored under its checkpoint tensor and the checksum that it was loaded with."""

    def __init__(self) -> None:
        self._kept: dict[str, torch.Tensor] = {}
        self._room = _MAX_BYTES
        self._incomplete: set[str] = set()

    def add(self, tensor: str, checksum: int, values: torch.Tensor | None) -> None:
        """Keep the `values` that have replaced a part of `tensor`. None means that they cannot be read."""
        usable = values is not None and values.is_floating_point() and values.itemsize > 1
        if values is not None and usable and values.nbytes <= self._room and bool(values.isfinite().all()):
            self._kept[f"{tensor}|{checksum}"] = values.cpu().clone(memory_format=torch.contiguous_format)
            self._room -= values.nbytes
        else:
            self._incomplete.add(tensor)

    def write(self, root: Path, rank: int) -> None:
        if whole := {key: values for key, values in self._kept.items() if _tensor_of(key) not in self._incomplete}:
            save_file(whole, root / f"changed-{rank}.safetensors")


def read(root: Path, tensor: str) -> list[tuple[torch.Tensor, int]]:
    """Return each rank's changed parts of a checkpoint tensor, with the checksums that they were loaded with."""
    stored = (item for path in sorted(root.glob("changed-*.safetensors")) for item in load_file(path).items())
    return [(values, int(key.rpartition("|")[2])) for key, values in stored if _tensor_of(key) == tensor]


def _tensor_of(key: str) -> str:
    return key.rpartition("|")[0]
