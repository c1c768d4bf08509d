"""Find or download a checkpoint, and read its config and headers. Imports no torch."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import (
    CONFIG,
    INDEX,
    PICKLE_INDEX,
    listing,
    pickle_names,
    read_json,
    shard_names,
    side_files,
    weight_map,
)
from difftest.checkpoint.layers import in_first_layers, layer_count, text_section
from difftest.checkpoint.safetensors_file import DamagedFile, TensorHeader, read_header
from difftest.errors import BadUsage, CouldNotTest, stop_if_exhausted
from difftest.folder_kinds import ADAPTER_CONFIG, GGUF_ADVICE, holds_adapter, what_it_is

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class NamesAnAdapter(BadUsage):
    """A hub id names a PEFT adapter, where a checkpoint is needed."""

    def __init__(self, model: str) -> None:
        super().__init__(f"{model} is an adapter. Give its base model here.")


def fetch(model: str, revision: str | None = None, *, layers: int | None = None) -> Path:
    """Return the local folder for a path or a hub id, downloading the checkpoint if needed.

    With ``layers``, shards that hold only later layers may be left out, so pass the result to ``first_layers``.
    """
    if folder := local_folder(model):
        return folder
    from difftest.checkpoint import hub

    try:
        repository = hub.repository(model, revision)
        if holds_adapter(repository.files):
            raise NamesAnAdapter(model)
        if CONFIG not in repository.files:
            advice = f" {GGUF_ADVICE}" if any(name.endswith(".gguf") for name in repository.files) else ""
            raise BadUsage(f"{model} has no {CONFIG} on the hub, so it is not a transformers checkpoint.{advice}")
        small = [*side_files(repository.files), INDEX]
        weights = _weight_files(repository.download(small), repository.files, layers)
        return repository.download([*small, *weights])
    except hub.Unreachable:
        if (folder := hub.cached(model, revision, ADAPTER_CONFIG)) and holds_adapter(listing(folder)):
            raise NamesAnAdapter(model) from None
        if folder := hub.cached(model, revision):
            weights = _weight_files(folder, listing(folder), layers)
            if weights and all((folder / name).is_file() for name in weights):
                return folder
        raise


def local_folder(model: str) -> Path | None:
    """Return ``model`` as a resolved folder, or None if it can only be a hub id."""
    path = Path(model).expanduser()
    try:
        # A config that is a link to nothing is left for `check` to report.
        has_config = any(os.path.lexists(path / name) for name in (CONFIG, ADAPTER_CONFIG))
        is_checkpoint = has_config or any(path.glob("*.safetensors"))
        if model and not is_checkpoint and (kind := what_it_is(path)):
            raise BadUsage(f"{model} is not a checkpoint's folder. {kind}")
        if model and path.is_dir():
            return path.resolve()
        if path.is_file():
            raise BadUsage(f"{model} is a file. Name the checkpoint's folder, which holds {CONFIG}.")
    except OSError as error:
        stop_if_exhausted(error)
        raise BadUsage(f"{model}: {error.strerror}.") from error
    if model.startswith((".", "/", "~")):
        raise BadUsage(f"{model}: no such folder.")
    return None


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        message = f"{folder} has no {CONFIG}, so it is not a transformers checkpoint."
        raise BadUsage(" ".join(filter(None, (message, what_it_is(folder)))))
    try:
        return read_json(folder / CONFIG)
    except ValueError as error:
        raise CouldNotTest(f"{folder / CONFIG} {error}.") from error


def headers(folder: Path) -> dict[str, TensorHeader]:
    """Return every tensor header that can be read. Absent and damaged shards are left for ``check`` to report."""
    tensors: dict[str, TensorHeader] = {}
    for shard in shard_names(listing(folder), weight_map(folder)):
        try:
            tensors |= read_header(folder / shard, shard)
        except DamagedFile as damage:
            tensors |= damage.tensors
    return tensors


def stored_dtype(folder: Path) -> str:
    """Return ``float32``, ``bfloat16`` or ``float16``: the config's dtype, or else the one with the most elements."""
    config = read_config(folder)
    for section in (config, text_section(config), *(value for value in config.values() if isinstance(value, dict))):
        for key in ("dtype", "torch_dtype"):
            if (dtype := str(section.get(key)).removeprefix("torch.")) in FLOATS.values():
                return dtype
    elements: Counter[str] = Counter()
    for header in headers(folder).values():
        if header.dtype in FLOATS:
            elements[FLOATS[header.dtype]] += header.size
    return elements.most_common(1)[0][0] if elements else "float32"


def _weight_files(folder: Path, names: Collection[str], layers: int | None) -> list[str]:
    index = weight_map(folder)
    shards = shard_names(names, index)
    if not shards:
        pickles = pickle_names(names)
        return [*pickles, *(name for name in names if pickles and name == PICKLE_INDEX)]
    if layers is not None and set(shards) == set(index.values()) and layers < (layer_count(read_config(folder)) or 0):
        return sorted({index[name] for name in in_first_layers(index, layers)})
    return shards
