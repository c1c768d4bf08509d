"""Measure a model and the machine's free memory, to place the reference."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from difftest.checkpoint.dequantise import source_of
from difftest.checkpoint.files import headers, stored_dtype
from difftest.checkpoint.folder import listing, pickle_names
from difftest.errors import BadUsage
from difftest.reference.offload.placement import Placement, choose

VARIABLE = "DIFFTEST_RESIDENT_GB"
_RESIDENT_GB = 2.0
_SHARE_OF_FREE = 1 / 3
"""The float32 model's share of free memory. The rest is for the 16-bit model, activations and the engine.
"""
_CGROUP = Path("/sys/fs/cgroup")


def placement_of(folder: Path) -> Placement:
    float32, limit = float32_bytes(folder), resident_limit()
    return choose(
        float32=float32,
        stored=_stored_bytes(source_of(folder) or folder),
        limit=limit,
        limit_is_set=bool(os.environ.get(VARIABLE)),
        host=min(_free_host_memory(), default=int(_RESIDENT_GB * 1e9 / _SHARE_OF_FREE)),
        gpus=free_gpu_memory() if float32 > limit else [],  # asking takes memory on each GPU
    )


def free_gpu_memory() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.mem_get_info(index)[0] for index in range(count)]


def _stored_bytes(folder: Path) -> int:
    files = {header.file for header in headers(folder).values()} or pickle_names(listing(folder))
    return sum((folder / name).stat().st_size for name in files)


def float32_bytes(folder: Path) -> int:
    """Return the size of a checkpoint's weights in float32. For pickles, it is estimated from the file sizes."""
    if stored := headers(folder):
        return 4 * sum(header.size for header in stored.values())
    pickled = sum((folder / name).stat().st_size for name in pickle_names(listing(folder)))
    return pickled * 4 // getattr(torch, stored_dtype(folder)).itemsize


def resident_limit() -> int:
    """Return the largest float32 size, in bytes, of a model that is kept in memory."""
    if not (asked := os.environ.get(VARIABLE)):
        return int(min([_RESIDENT_GB * 1e9, *(free * _SHARE_OF_FREE for free in _free_memory())]))
    with suppress(ValueError):
        if 0 <= (limit := float(asked) * 1e9) < math.inf:
            return int(limit)
    raise BadUsage(f'{VARIABLE} is "{asked}". Give a number of GB, or 0 to offload every model.')


def _free_memory() -> Iterator[int]:
    yield from _free_host_memory()
    if torch.cuda.is_available():
        yield torch.cuda.mem_get_info()[0]


def _free_host_memory() -> Iterator[int]:
    """Yield the free bytes of the machine and the container, for each that is known."""
    with suppress(OSError, KeyError):
        yield _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(OSError, KeyError, ValueError):
        yield int((_CGROUP / "memory.max").read_text()) - _figures(_CGROUP / "memory.stat")["anon"]


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
