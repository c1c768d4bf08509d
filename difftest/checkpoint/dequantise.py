"""Write a float32 copy of a quantised checkpoint: the weights that an engine's kernels should compute with."""

from __future__ import annotations

import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from difftest.checkpoint.decoding import decoded
from difftest.checkpoint.files import headers, read_config
from difftest.checkpoint.folder import CONFIG, INDEX, SINGLE, listing, side_files, write_json
from difftest.checkpoint.layers import text_section
from difftest.checkpoint.safetensors_file import TensorHeader
from difftest.checkpoint.schemes import (
    UnknownLayout,
    is_cache_scale,
    is_quantised,
    quantization_config,
    weight_of,
)
from difftest.errors import CouldNotTest, stop_if_exhausted


def dequantised(folder: Path, out: Path) -> Path | None:
    """Write the copy and return ``out``. Return None if ``folder`` is not quantised or stores no quantised tensor."""
    config, stored = read_config(folder), headers(folder)
    described = quantization_config(config)
    coded = {weight_of(name) or name for name, header in stored.items() if is_quantised(header)}
    if described is None or not coded:
        return None
    shards: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for weight, parts in _grouped(stored, coded).items():
        shards[stored[parts[0]].file][weight] = parts
    try:
        out.mkdir(parents=True, exist_ok=True)
        index: dict[str, str] = {}
        for number, weights in enumerate(shards.values(), 1):
            file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {w: _float32(folder, stored, w, parts, described[1], w in coded) for w, parts in weights.items()}
            save_file(tensors, out / file, metadata={"format": "pt"})
            index |= dict.fromkeys(tensors, file)
        if len(shards) > 1:
            write_json(out / INDEX, {"metadata": {}, "weight_map": index})
        _copy_side_files(folder, config, out)
    except (OSError, SafetensorError) as error:
        raise CouldNotTest(f"Cannot write a float copy of {folder} to {out}: {error}") from error
    return out


def _grouped(stored: dict[str, TensorHeader], coded: set[str]) -> dict[str, list[str]]:
    """Group tensor names by the weight that they belong to. KV cache scales are dropped."""
    groups = defaultdict(list)
    for name in stored:
        if not is_cache_scale(name):
            owner = weight_of(name)
            groups[owner if owner in coded else name].append(name)
    return groups


def _float32(
    folder: Path, stored: dict[str, TensorHeader], weight: str, names: list[str], settings: Any, coded: bool
) -> torch.Tensor:
    parts = {}
    for name in names:  # a weight's parts may be in different shards
        with safe_open(folder / stored[name].file, "pt") as shard:
            parts[name] = shard.get_tensor(name)
    if not coded:
        (tensor,) = parts.values()
        return tensor.float() if tensor.is_floating_point() else tensor
    try:
        return decoded(weight, parts, settings)
    except UnknownLayout as layout:
        raise CouldNotTest(f"{folder}: difftest cannot dequantise {weight}. It does not know {layout}.") from layout
    except (KeyError, RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
        stop_if_exhausted(error)
        raise CouldNotTest(
            f"{folder}: the tensors of {weight} do not fit the quantisation config. Run `difftest check` for details."
        ) from error


def _copy_side_files(folder: Path, config: dict[str, Any], out: Path) -> None:
    for name in side_files(listing(folder)):
        if "quant" not in name or not name.endswith(".json"):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, out / name)
    for section in (config, text_section(config)):
        for key in ("quantization_config", "compression_config"):
            section.pop(key, None)
        section.update({key: "float32" for key in ("dtype", "torch_dtype") if key in section})
    write_json(out / CONFIG, config)
