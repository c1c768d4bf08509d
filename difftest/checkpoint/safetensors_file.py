"""Read safetensors headers and copy tensors, without torch.

The safetensors library opens only complete, valid files. difftest has to describe damaged files too, and a header may
come from the hub without its data.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.errors import stop_if_exhausted
from difftest.findings import Code

LENGTH = struct.Struct("<Q")
LARGEST_HEADER = 100_000_000  # the limit that the format sets
LFS_POINTER = b"version https://git-lfs"
_CHUNK = 1 << 24


@dataclass(frozen=True)
class TensorHeader:
    shape: tuple[int, ...]
    dtype: str
    """The safetensors name of the dtype: ``BF16``, ``F8_E4M3``, ``I32``."""
    file: str
    """The shard's name inside the checkpoint."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class DamagedFile(Exception):
    """A shard that cannot be loaded. The text is meant to follow the file's name."""

    def __init__(self, code: Code, problem: str, tensors: dict[str, TensorHeader] | None = None) -> None:
        super().__init__(problem)
        self.code = code
        self.tensors = tensors or {}


def read_header(path: Path, name: str | None = None) -> dict[str, TensorHeader]:
    try:
        entries, start = _entries(path)
        size = path.stat().st_size
    except OSError as error:
        stop_if_exhausted(error)
        raise DamagedFile(Code.UNREADABLE_FILE, f"cannot be read: {error.strerror}") from error
    tensors = {key: TensorHeader(tuple(e["shape"]), e["dtype"], name or path.name) for key, e in entries.items()}
    promised = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if size < promised:
        raise DamagedFile(Code.TRUNCATED_FILE, f"is cut short: it has {size:,} of {promised:,} bytes", tensors)
    if size > promised:
        raise DamagedFile(Code.DAMAGED_FILE, f"has {size:,} bytes where its header accounts for {promised:,}", tensors)
    return tensors


def offsets(path: Path) -> dict[str, int]:
    """Return the file offset at which each tensor's bytes start."""
    entries, start = _entries(path)
    return {name: start + entry["data_offsets"][0] for name, entry in entries.items()}


def copy_tensors(source: Path, shapes: Mapping[str, tuple[int, ...]], target: Path) -> None:
    """Write a file with only the tensors in ``shapes``, in constant memory.

    If a matrix's shape in ``shapes`` is smaller than the stored one, its first rows and columns are copied.
    """
    entries, start = _entries(source)
    # The source's order keeps every tensor aligned to its dtype.
    kept = sorted(shapes, key=lambda name: entries[name]["data_offsets"])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in kept:
        size = sum(length for _, length in _runs(entries[name], shapes[name]))
        header[name] = {"dtype": entries[name]["dtype"], "shape": shapes[name], "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with source.open("rb") as reader, target.open("wb") as writer:
        writer.write(LENGTH.pack(len(text)) + text)
        for name in kept:
            for offset, length in _runs(entries[name], shapes[name]):
                reader.seek(start + offset)
                writer.write(reader.read(length))


def _runs(entry: dict[str, Any], shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each byte range to copy."""
    first, last = entry["data_offsets"]
    if tuple(entry["shape"]) == shape:
        return ((offset, min(_CHUNK, last - offset)) for offset in range(first, last, _CHUNK))
    rows, columns = entry["shape"]
    stride = (last - first) // rows
    return ((first + row * stride, stride * shape[1] // columns) for row in range(shape[0]))


def _entries(path: Path) -> tuple[dict[str, Any], int]:
    """Return each tensor's header entry, and the offset at which the data starts."""
    with path.open("rb") as file:
        lead = file.read(len(LFS_POINTER))
        if lead == LFS_POINTER:
            raise DamagedFile(Code.LFS_POINTER, "is a Git LFS pointer, not the weights")
        if len(lead) < LENGTH.size:
            raise DamagedFile(Code.TRUNCATED_FILE, f"is cut short: it has {len(lead)} bytes")
        (length,) = LENGTH.unpack_from(lead)
        if length > LARGEST_HEADER:
            raise DamagedFile(Code.DAMAGED_FILE, "is not a safetensors file")
        file.seek(LENGTH.size)
        text = file.read(length)
    if len(text) < length:
        raise DamagedFile(Code.TRUNCATED_FILE, "is cut short, inside its header")
    try:
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
    except (ValueError, AttributeError, RecursionError) as error:
        raise DamagedFile(Code.DAMAGED_FILE, "has a header that is not a JSON object") from error
    for name, entry in entries.items():
        if not _is_entry(entry):
            raise DamagedFile(Code.DAMAGED_FILE, f"has a malformed header entry for {name}")
    return entries, LENGTH.size + length


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        return False
    shape, offsets = entry.get("shape"), entry.get("data_offsets")
    if not isinstance(shape, list) or not isinstance(offsets, list) or len(offsets) != 2:
        return False
    return all(isinstance(number, int) and number >= 0 for number in shape + offsets)
