"""Index an engine's step files: the file and offset of every tensor, by rank and step."""

from __future__ import annotations

import json
import math
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from difftest.checkpoint.safetensors_file import LENGTH
from difftest.findings import Gap
from difftest.reference.disk import Extent
from difftest.trace import records
from difftest.trace.capture import Capture, Span, StepPart

DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"{sign}{bits}": f"{name}{bits}" for sign, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


@dataclass
class StepFiles:
    """The requests and tensors of one step on one rank, merged from all its files."""

    spans: list[Span] = field(default_factory=list)
    tensors: dict[str, Extent] = field(default_factory=dict)


class CapturedSteps:
    """The index of a capture's step files. Only their headers are read."""

    def __init__(self, capture: Capture) -> None:
        self.ranks: dict[int, dict[int, StepFiles]] = defaultdict(lambda: defaultdict(StepFiles))
        self.split_experts = capture.parallel().expert > 1
        gaps: dict[Gap, None] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        for path in capture.step_files():
            rank, number, _ = (int(piece) for piece in path.stem.split("-"))
            step = self.ranks[rank][number]
            with records.reading(path):
                part = records.loads(self._index(path, step.tensors), StepPart, path)
            step.spans = step.spans or part.spans
            step.tensors |= {
                sys.intern(key): step.tensors[to] for key, to in part.aliases.items() if to in step.tensors
            }
            gaps |= dict.fromkeys(part.gaps)
        self.gaps = [*gaps]
        self.keys = {key for steps in self.ranks.values() for step in steps.values() for key in step.tensors}

    def _index(self, path: Path, tensors: dict[str, Extent]) -> str:
        """Add the file's tensors to `tensors`, and return its step metadata as JSON text.

        The header is parsed here because the safetensors library does not expose offsets.
        """
        name, size = str(path), path.stat().st_size
        with path.open("rb") as file:
            start = LENGTH.size + int.from_bytes(file.read(LENGTH.size), "little")
            if start > size:
                raise ValueError("its header is cut short")
            entries = json.loads(file.read(start - LENGTH.size))
        metadata, end = entries.pop("__metadata__")["step"], start
        for key, entry in entries.items():
            dtype, shape = getattr(torch, DTYPES[entry["dtype"]]), tuple(entry["shape"])
            first, last = entry["data_offsets"]
            if first < 0 or last - first != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the size of {key} does not fit its shape")
            # Every step repeats the same few names and shapes, so sharing them saves memory.
            tensors[sys.intern(key)] = Extent(name, start + first, dtype, self._shapes.setdefault(shape, shape))
            end = max(end, start + last)
        if end != size:
            raise ValueError(f"it has {size:,} of {end:,} bytes")
        return str(metadata)
