"""Turn sampled rollouts into dumps with known causes."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks.rollouts.sampling import Row, Source
from difftest.findings import Code

STALE, SHIFTED, TEMPERATURE = Code.DUMP_STALE_WEIGHTS, Code.DUMP_SHIFTED, Code.DUMP_TEMPERATURE


@dataclass(frozen=True)
class Dump:
    name: str
    rows: list[Row]
    causes: set[Code] = field(default_factory=set)
    update: float = 0.0
    """How far the checkpoint has moved since the dump was sampled, relative to each weight's size."""


def dumps(source: Source, work: Path) -> Iterator[Dump]:
    sampled, tokenizer = source.rows(work), AutoTokenizer.from_pretrained(source.checkpoint(work))
    plain, cool, nucleus = sampled["plain"], sampled["cool"], sampled["top-p"]
    anew = [retokenised(row, tokenizer) for row in plain]
    yield Dump("clean", plain)
    yield Dump("temperature 0.7, stated", stated(cool, temperature=0.7))
    yield Dump("top-p 0.9, stated", stated(nucleus, top_p=0.9))
    yield Dump("top-p 0.9, not stated", nucleus, {Code.DUMP_TRUNCATED} if source.engine == "vllm" else set())
    yield Dump("temperature applied", cool, {TEMPERATURE})
    yield Dump("temperature not applied", stated(plain, temperature=0.7), {TEMPERATURE})
    yield Dump("shifted left", [shifted(row, 1) for row in plain], {SHIFTED})
    yield Dump("shifted right", [shifted(row, -1) for row in plain], {SHIFTED})
    yield Dump("shifted, with temperature", [shifted(row, 1) for row in cool], {SHIFTED, TEMPERATURE})
    yield Dump(
        "one row shifted, one with temperature", [shifted(plain[0], 1), cool[1], *plain[2:]], {SHIFTED, TEMPERATURE}
    )
    yield Dump("a tool's output under the mask", [with_zeros(row) for row in plain], {Code.DUMP_MASK})
    if any(new["completion_ids"] != old["completion_ids"] for new, old in zip(anew, plain, strict=True)):
        yield Dump("retokenised", anew, {Code.DUMP_RETOKENISED})
    if "all" in sampled:
        yield Dump("temperature, top-k and top-p", sampled["all"], {TEMPERATURE, Code.DUMP_TRUNCATED})
        yield Dump("... stated", stated(sampled["all"], **source.settings["all"]))
    small = 0.001 if source.dtype == "float32" else 0.03
    yield Dump("stale", plain, {STALE}, update=small)
    yield Dump("stale and shifted", [shifted(row, 1) for row in plain], {STALE, SHIFTED}, update=small)
    yield Dump("stale, with temperature", cool, {STALE, TEMPERATURE}, update=small)
    yield Dump("very stale", plain, {STALE}, update=0.3)


def stated(rows: list[Row], **sampling: float) -> list[Row]:
    return [row | {"sampling": sampling} for row in rows]


def shifted(row: Row, by: int) -> Row:
    values = row["logprobs"]
    return row | {"logprobs": [*values[1:], 0.0] if by > 0 else [0.0, *values[:-1]]}


def with_zeros(row: Row) -> Row:
    return row | {"logprobs": [0.0 if 10 <= at < 16 else value for at, value in enumerate(row["logprobs"])]}


def retokenised(row: Row, tokenizer: Any) -> Row:
    """Decode the completion and tokenise it again. Cut the longer of the two lists."""
    ids = tokenizer(tokenizer.decode(row["completion_ids"]), add_special_tokens=False)["input_ids"]
    count = min(len(ids), len(row["logprobs"]))
    return row | {"completion_ids": ids[:count], "logprobs": row["logprobs"][:count]}


def updated(checkpoint: Path, size: float, out: Path) -> Path:
    """Return a copy of the checkpoint with seeded noise on each matrix, in place of steps of training."""
    if not out.exists():
        shutil.copytree(checkpoint, out, ignore=shutil.ignore_patterns("*.safetensors"))
        seeded = torch.Generator().manual_seed(0)
        for file in checkpoint.glob("*.safetensors"):
            tensors = load_file(file)
            for tensor in (tensor for tensor in tensors.values() if tensor.ndim > 1):
                tensor += size * tensor.float().std() * torch.randn(tensor.shape, generator=seeded)
            save_file(tensors, out / file.name, metadata={"format": "pt"})
    return out
