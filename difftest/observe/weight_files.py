"""Record which files an engine takes its tensors from, in a folder that has more than transformers reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from difftest.checkpoint.folder import listing, shard_names, weight_map
from difftest.trace.capture import FilesRead


class WeightFiles:
    """A watch on a loader's tensors. Loaders map their files into memory, so a tensor's address tells its file."""

    def __init__(self, folder: Path) -> None:
        files = [name for name in listing(folder) if name.endswith(".safetensors")]
        self._expected = shard_names(files, weight_map(folder))
        doubtful = any("/" not in name and name not in self._expected for name in files)
        self._names = {str((folder / name).resolve()): name for name in files} if doubtful else {}
        self._read: set[str] = set()
        self._last: dict[str, str] = {}

    def follow(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if self._names and (file := self._names.get(_mapped_file(tensor.data_ptr()))):
                self._read.add(file)
                self._last[name] = file
            yield name, tensor

    def record(self) -> FilesRead | None:
        """Return what was read, or None if the engine was seen to read nothing that transformers does not."""
        if self._read <= set(self._expected):
            return None
        others = {name: file for name, file in self._last.items() if file not in self._expected}
        return FilesRead(engine=sorted(self._read), reference=self._expected, from_others=others)


def _mapped_file(address: int) -> str:
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        start, end = (int(bound, 16) for bound in line.partition(" ")[0].split("-"))
        if start <= address < end:
            return "".join(line.split(maxsplit=5)[5:])
    return ""
