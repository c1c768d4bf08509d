"""The second checkpoint of a live update: make a seeded one, check that one fits the first, and compare the two."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from difftest.checkpoint.architecture import silenced, suppress_errors
from difftest.checkpoint.files import FLOATS, read_config
from difftest.checkpoint.folder import CONFIG, INDEX, listing, shard_names, side_files, weight_map
from difftest.checkpoint.safetensors_file import DamagedFile, TensorHeader, read_header
from difftest.errors import CouldNotTest
from difftest.observe import progress

_SPREAD = 0.1
"""A seeded checkpoint's values differ by this share: far above bfloat16's rounding, and the model still works."""
_NOT_THE_MODEL = {"dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "auto_map", "architectures"}
_NOT_THE_MODEL |= {"bos_token_id", "eos_token_id", "pad_token_id"}
"""Config keys that trainers rewrite when they save, and that do not change what the weights compute."""
_LISTED = 3


def write_seeded(source: Path, seed: int, out: Path) -> None:
    """Write `source` with every float changed by a seeded random factor. Packed integers stay as they are."""
    _link(source, [*side_files(listing(source)), INDEX], out)
    shards = sorted({header.file for header in _headers(source, "model").values()})
    for shard in progress.counted("seeding", shards, len(shards)):
        tensors = {name: _changed(name, tensor, seed) for name, tensor in load_file(source / shard).items()}
        (out / shard).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, out / shard, metadata={"format": "pt"})


def write_updated(first: Path, second: Path, out: Path, trust_remote_code: bool) -> None:
    """Link what an engine serves after the update: the second's weights, with the first's config and tokenizer.

    Raise an error if the second checkpoint is another model.
    """
    before, after = _headers(first, "model"), _headers(second, "reload")
    if (second / CONFIG).exists():
        old, new = (dict(_flattened(_config(folder, trust_remote_code))) for folder in (first, second))
        keys = [key for key in old | new if old.get(key) != new.get(key)]
        _refuse("configs", [f"{key} is {old.get(key)} in the first and {new.get(key)} in the second" for key in keys])
    # Whether a tied head is stored depends on what saved the checkpoint. The check of the files sees if it is needed.
    names = [name for name in before | after if (name in before and name in after) or "lm_head" not in name]
    _refuse("tensors", [problem for name in names if (problem := _mismatch(name, before.get(name), after.get(name)))])
    _link(first, side_files(listing(first)), out)
    shards = {header.file for header in after.values()}
    _link(second, [*shards, INDEX] if shards == set(weight_map(second).values()) else shards, out)


def equal_tensors(first: Path, second: Path, names: Collection[str], dtype: str) -> list[str]:
    """Return those of `names` that are equal in both checkpoints, once they are rounded to `dtype`."""
    sides = [(first, _headers(first, "model")), (second, _headers(second, "reload"))]

    def read(folder: Path, header: TensorHeader, name: str) -> torch.Tensor:
        with safe_open(folder / header.file, "pt") as file:
            tensor = file.get_tensor(name)
        rounded = tensor.to(getattr(torch, dtype)) if header.dtype in FLOATS else tensor
        return rounded.reshape(-1).view(torch.uint8)

    shared = [name for name in names if all(name in stored for _, stored in sides)]
    pairs = progress.counted("comparing the checkpoints", shared, len(shared))
    return [name for name in pairs if torch.equal(*(read(folder, stored[name], name) for folder, stored in sides))]


def _changed(name: str, tensor: torch.Tensor, seed: int) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = tensor.float()
    if "scale" in name.rpartition(".")[2]:
        # Formats tie their scales together, or need powers of two, so all get one factor.
        factor: Any = 2.0 if bool((values.frexp().mantissa == 0.5).all()) else 1 + _SPREAD
    else:
        # The factors depend on the shape and not on the name, so that tensors which were equal stay equal.
        factor = (_SPREAD * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))).exp()
    limits = torch.finfo(tensor.dtype)
    return (values * factor).clamp(limits.min, limits.max).to(tensor.dtype)


def _headers(folder: Path, key: str) -> dict[str, TensorHeader]:
    found: dict[str, TensorHeader] = {}
    for shard in shard_names(listing(folder), weight_map(folder)):
        try:
            found |= read_header(folder / shard, shard)
        except DamagedFile as damage:
            raise CouldNotTest(f'{folder / shard}, of the case\'s "{key}", {damage}.') from None
    if not found:
        raise CouldNotTest(f'"reload" needs safetensors weights, and {folder}, the case\'s "{key}", has none.')
    return found


def _config(folder: Path, trust_remote_code: bool) -> dict[str, Any]:
    """Return the config as transformers reads it, since its releases save the same model under different keys."""
    with suppress_errors(), silenced():
        return dict(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code).to_dict())
    return read_config(folder)


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if str(key).startswith("_") or str(key).endswith("version") or key in _NOT_THE_MODEL:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _mismatch(name: str, old: TensorHeader | None, new: TensorHeader | None) -> str | None:
    if old is None or new is None:
        return f"{name} is only in the {'second' if old is None else 'first'}"
    if old.shape != new.shape:
        return f"{name} is {[*old.shape]} in the first and {[*new.shape]} in the second"
    if old.dtype != new.dtype and not {old.dtype, new.dtype} <= FLOATS.keys():
        return f"{name} is {old.dtype} in the first and {new.dtype} in the second"
    return None


def _refuse(what: str, problems: list[str]) -> None:
    if problems:
        more = f", and {len(problems) - _LISTED} more differ" if len(problems) > _LISTED else ""
        raise CouldNotTest(
            f'"model" and "reload" have different {what}: {"; ".join(problems[:_LISTED])}{more}. '
            "A live update replaces only the values of the weights, so give two checkpoints of one model."
        )


def _link(source: Path, names: Collection[str], out: Path) -> None:
    for name in (name for name in names if (source / name).exists()):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).symlink_to((source / name).resolve())
