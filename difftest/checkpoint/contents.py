"""Read a checkpoint's small files and safetensors headers, without reading or downloading weights. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from difftest.checkpoint.files import local_folder
from difftest.checkpoint.folder import (
    CONFIG,
    INDEX,
    SINGLE,
    engine_shard_names,
    listing,
    read_json,
    shard_names,
    side_files,
    weight_map,
)
from difftest.checkpoint.safetensors_file import DamagedFile, TensorHeader, read_header


@dataclass
class Contents:
    folder: Path
    """The local folder with the small files. The weights of a hub checkpoint may be absent from it."""
    files: list[str]
    index: dict[str, str] = field(default_factory=dict)
    shards: dict[str, dict[str, TensorHeader]] = field(default_factory=dict)
    damage: dict[str, DamagedFile] = field(default_factory=dict)
    others: dict[str, dict[str, TensorHeader]] = field(default_factory=dict)
    """The safetensors files that the engines read, and transformers does not."""
    damaged_others: dict[str, DamagedFile] = field(default_factory=dict)
    _parsed: dict[str, dict[str, Any] | ValueError] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[str, TensorHeader]:
        return {name: header for shard in self.shards.values() for name, header in shard.items()}

    @property
    def config(self) -> dict[str, Any]:
        return self.json(CONFIG)

    def json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, or {} if the file is absent or malformed."""
        content = self._parse(name)
        return content if isinstance(content, dict) else {}

    def text(self, name: str) -> str:
        """Return a file's text, or "" if the file is absent."""
        return (self.folder / name).read_text(encoding="utf-8", errors="replace") if name in self.files else ""

    def json_problem(self, name: str) -> ValueError | None:
        content = self._parse(name)
        return None if isinstance(content, dict) else content

    def _parse(self, name: str) -> dict[str, Any] | ValueError:
        if name not in self._parsed:
            try:
                self._parsed[name] = read_json(self.folder / name) if name in self.files else {}
            except ValueError as problem:
                self._parsed[name] = problem
        return self._parsed[name]


def read_contents(model: str, revision: str | None = None, *, tensors: bool = True) -> Contents:
    """Read a folder or a hub checkpoint. With ``tensors=False``, skip the shard index and the headers."""
    if folder := local_folder(model):
        return _local(folder, tensors)
    from difftest.checkpoint import hub

    try:
        repository = hub.repository(model, revision)
        folder = repository.download([*side_files(repository.files), INDEX])

        def header(shard: str) -> dict[str, TensorHeader]:
            return read_header(folder / shard, shard) if (folder / shard).is_file() else repository.header(shard)

        contents = Contents(folder, repository.files)
        return _read(contents, header) if tensors else contents
    except hub.Unreachable:
        if cached := hub.cached(model, revision):
            contents = _local(cached, tensors)
            # Shards that were never downloaded would be reported as missing from the checkpoint.
            if not tensors or (contents.shards and set(contents.index.values()) <= set(contents.files)):
                return contents
        raise


def _local(folder: Path, tensors: bool) -> Contents:
    contents = Contents(folder, listing(folder))
    return _read(contents, lambda name: read_header(folder / name, name)) if tensors else contents


def _read(contents: Contents, header: Callable[[str], dict[str, TensorHeader]]) -> Contents:
    contents.index = weight_map(contents.folder) if INDEX in contents.files else {}
    present = [shard for shard in shard_names(contents.files, contents.index) if shard in contents.files]
    with ThreadPoolExecutor(8) as pool:
        for shard, future in zip(present, [pool.submit(header, shard) for shard in present], strict=True):
            try:
                contents.shards[shard] = future.result()
            except DamagedFile as damage:
                contents.shards[shard], contents.damage[shard] = damage.tensors, damage
    for other in engine_shard_names(contents.files, contents.index) if present == [SINGLE] else ():
        if other != SINGLE and other in contents.files:
            try:
                contents.others[other] = header(other)
            except DamagedFile as damage:
                contents.others[other], contents.damaged_others[other] = damage.tensors, damage
    return contents
