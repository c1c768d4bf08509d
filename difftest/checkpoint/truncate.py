"""Cut a checkpoint to its first text layers. Imports no torch."""

from __future__ import annotations

from pathlib import Path

from difftest.checkpoint.files import headers, read_config
from difftest.checkpoint.folder import (
    CONFIG,
    INDEX,
    SINGLE,
    engine_shard_names,
    listing,
    shard_names,
    side_files,
    weight_map,
    write_json,
)
from difftest.checkpoint.layers import in_first_layers, keep_layers, layer_count, numbered, text_layers, text_section
from difftest.checkpoint.safetensors_file import DamagedFile, copy_tensors, read_header
from difftest.errors import BadUsage, CouldNotTest


def first_layers(folder: Path, layers: int, out: Path) -> Path:
    """Write the cut checkpoint to ``out``, linking unchanged files, and return ``out``.

    If ``folder`` has no more than ``layers`` layers, return ``folder`` and write nothing.
    """
    if layers < 1:
        raise BadUsage(f"layers must be 1 or more, not {layers}.")
    config, index = read_config(folder), weight_map(folder)
    files = listing(folder)
    shards = shard_names(files, index)
    # The index also names the tensors of shards that were not downloaded.
    places = {name: shard for name, shard in index.items() if shard in shards}
    places |= {name: header.file for name, header in headers(folder).items()}
    numbers = text_layers(places)
    if not numbers:
        raise CouldNotTest(f"{folder}: `layers` needs safetensors weights with numbered layers, and found none.")
    count = layer_count(config) or max(numbers.values()) + 1
    if layers >= count:
        return folder
    kept = {name: places[name] for name in in_first_layers(places, layers)}
    shares = [
        n for key, n in text_section(config).items() if "per_layer" in key and "vocab" not in key and type(n) is int
    ]
    narrower = {count * share: layers * share for share in shares}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in side_files(files):
            if name != CONFIG:
                _unlinked(out / name).symlink_to((folder / name).resolve())
        size = sum(_write_shard(folder / shard, kept, narrower, out / shard) for shard in sorted(set(kept.values())))
        # Files that only the engines read are cut too, or the copy would hide that the two sides read different ones.
        listed = {name: index[name] for name in kept if name in index}
        others = {*engine_shard_names(files, listed)} & {*files} - {SINGLE} if shards == [SINGLE] else set()
        for other in others:
            _write_shard(folder / other, kept, narrower, out / other)
        if index:
            listed = listed if others else kept
            write_json(_unlinked(out / INDEX), {"metadata": {"total_size": size}, "weight_map": listed})
        write_json(_unlinked(out / CONFIG), keep_layers(config, range(layers), count))
    except OSError as error:
        raise CouldNotTest(f"Cannot write the first {layers} layers to {out}: {error.strerror}.") from error
    return out


def _write_shard(source: Path, kept: dict[str, str], narrower: dict[int, int], target: Path) -> int:
    if not source.exists():
        return 0  # still in the index, so that check reports it
    try:
        stored = {name: header.shape for name, header in read_header(source).items()}
    except DamagedFile:
        stored = {}  # linked unchanged, so that check reports the damage
    shapes = {name: _cut(name, shape, narrower) for name, shape in stored.items() if name in kept}
    if shapes == stored:
        _unlinked(target).symlink_to(source.resolve())
    else:
        copy_tensors(source, shapes, _unlinked(target))
    return target.stat().st_size


def _cut(name: str, shape: tuple[int, ...], narrower: dict[int, int]) -> tuple[int, ...]:
    """Return a tensor's new shape. Per-layer embeddings and their projection concatenate one slice for each layer."""
    if "per_layer" not in name or len(shape) != 2 or numbered(name):
        return shape
    rows, columns = shape
    return (rows, narrower.get(columns, columns)) if "embed" in name else (narrower.get(rows, rows), columns)


def _unlinked(path: Path) -> Path:
    """Unlink ``path`` and return it.

    Writing through a link from an earlier call would change the original checkpoint.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path
