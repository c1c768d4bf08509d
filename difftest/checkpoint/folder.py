"""Classify and read the files in a checkpoint folder."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from difftest.errors import stop_if_exhausted

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PICKLE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"
_SMALL = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".vocab", ".bpe", ".spm", ".codes")
_OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
"""The files of sentence-transformers' pooling and dense layers."""


class LfsPointer(ValueError):
    """The file is a Git LFS pointer in place of its content."""


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. On failure, raise a ``ValueError`` whose text is meant to follow the file's name."""
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text)
    except OSError as error:
        stop_if_exhausted(error)
        raise ValueError(f"cannot be read: {error.strerror}") from error
    except json.JSONDecodeError as error:
        if text.startswith("version https://git-lfs"):
            raise LfsPointer("is a Git LFS pointer; run `git lfs pull`") from error
        raise ValueError(f"is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})") from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise ValueError("is not valid JSON") from error
    if not isinstance(content, dict):
        raise ValueError("is not a JSON object")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def listing(folder: Path) -> list[str]:
    """Return the relative names of the files in ``folder`` and its direct subfolders, except hidden ones."""
    paths = (path.relative_to(folder) for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


def weight_map(folder: Path, index: str = INDEX) -> dict[str, str]:
    """Return the index's map from tensor name to shard, or {} if there is no usable index."""
    try:
        shards = read_json(folder / index).get("weight_map")
    except ValueError:
        return {}
    if isinstance(shards, dict) and all(_stays_inside(shard) for shard in shards.values()):
        return shards
    return {}


def shard_names(names: Collection[str], index: dict[str, str]) -> list[str]:
    """Return the model's safetensors files, chosen in transformers' order of preference. Some may be absent."""
    if SINGLE in names and SINGLE not in index.values():
        return [SINGLE]
    if index:
        return sorted(set(index.values()))
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return sorted([name for name in found if name.startswith("model")] or found)


def engine_shard_names(names: Collection[str], index: dict[str, str]) -> list[str]:
    """Return the safetensors files that vLLM and SGLang read: those of the index, or else every one.

    Mistral's ``consolidated`` files are left out. They are the same weights under other names, and stored on purpose.
    """
    found = (name for name in names if name.endswith(".safetensors") and "/" not in name)
    return sorted(set(index.values()) or (name for name in found if not name.startswith("consolidated")))


def pickle_names(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.startswith("pytorch_model") and name.endswith(".bin"))


def side_files(names: Collection[str]) -> list[str]:
    """Return the files that loading reads besides weights: configs, tokenizer, templates, processor and remote code."""
    return [
        name
        for name in names
        if (name.endswith((".py", ".jinja") if "/" in name else _SMALL) and not name.endswith(".index.json"))
        or _OF_A_MODULE.fullmatch(name)
    ]


def _stays_inside(shard: Any) -> bool:
    if not isinstance(shard, str) or not shard or "\0" in shard:
        return False
    return not PurePosixPath(shard).is_absolute() and ".." not in PurePosixPath(shard).parts
