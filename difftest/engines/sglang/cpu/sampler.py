"""Let seeded sampling run on a CPU. Its hash has a Triton kernel, but the launcher sends CPU tensors to sgl_kernel."""

import importlib
from typing import Any

import torch
from sglang.srt.layers import sampler

_MODULE = "sglang.kernels.ops.sampling.murmur_hash"


def install() -> None:
    if getattr(getattr(sampler, "murmur_hash32", None), "__module__", None) == _MODULE:
        sampler.murmur_hash32 = hashes


def hashes(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return the hashes [rows, columns], with one program for each row."""
    kernel: Any = importlib.import_module(_MODULE).murmur_hash32_kernel
    rows, width = len(seeds), len(columns)
    found = torch.empty((rows, width), dtype=torch.uint32)
    kernel[rows, 1](seeds, positions, columns, found, rows, width, BLOCK_SIZE=1 << (width - 1).bit_length())
    return found
