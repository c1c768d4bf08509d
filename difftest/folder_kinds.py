"""Recognise what users give in place of a checkpoint's folder, and say what to give instead."""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

GGUF_ADVICE = "difftest does not read GGUF. Give the transformers checkpoint that it was converted from."
RELINK_ADVICE = "Restore the target, or copy the checkpoint again with `cp -rL`, which follows links."

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_HUB_PREFIX = "models--"


def what_it_is(path: Path) -> str | None:
    """Return sentences that say what `path` is and what to do, or None if it is of no known kind."""
    with suppress(OSError):
        if path.is_symlink() and not path.exists():
            return f"It is a link to {path.readlink()}, which does not exist."
        if path.is_file():
            return f"It is a GGUF file. {GGUF_ADVICE}" if path.suffix.lower() == ".gguf" else None
        if path.is_dir():
            return _dangling(path) or _hub_cache(path) or _parent(path) or _gguf(path)
    return None


def is_trainer_output(folder: Path) -> bool:
    """Return whether a trainer saved its checkpoints in `folder`, where it may also have left YAML files."""
    return any(folder.glob("checkpoint-*/trainer_state.json"))


def holds_adapter(files: Collection[str]) -> bool:
    """Return whether a folder with these files is a PEFT adapter. Some trainers leave the base's config.json in one."""
    has_model = any(re.fullmatch(r"(pytorch_)?model.*\.(safetensors|bin)", name) for name in files)
    return ADAPTER_CONFIG in files and not has_model


def base_of_adapter(folder: Path) -> tuple[str, str | None]:
    """Return the absolute folder or the hub id of an adapter's base model, and its revision. Raise `ValueError`."""
    advice = f'Give the base model as the model, and the adapter with "lora" or --lora {folder}'
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{folder / ADAPTER_CONFIG} cannot be read as a JSON object: {error}") from None
    if not isinstance(base, str) or not base.strip():
        raise ValueError(f'{folder} is an adapter, and has no "base_model_name_or_path". {advice}')
    # The path is relative to wherever the trainer ran, which is most likely above the adapter.
    for parent in (Path.cwd(), *folder.parents):
        path = os.path.normpath(parent / os.path.expanduser(base))  # noqa: PTH111
        if os.path.isfile(f"{path}/config.json") and path != str(folder):  # noqa: PTH113
            return path, None
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", base):
        raise ValueError(f"{folder} is an adapter for {base!r}, which is not on this machine. {advice}")
    return base, revision if isinstance(revision, str) else None


def _dangling(folder: Path) -> str | None:
    config = folder / "config.json"
    if config.is_symlink() and not config.exists():
        return f"Its config.json is a link to {config.readlink()}, which does not exist. {RELINK_ADVICE}"
    return None


def _hub_cache(folder: Path) -> str | None:
    if snapshots := sorted((path for path in folder.glob("snapshots/*") if path.is_dir()), key=os.path.getmtime):
        main = folder / "refs/main"
        commit = main.read_text(errors="replace").strip() if main.is_file() else None
        snapshot = next((path for path in snapshots if path.name == commit), snapshots[-1])
        by_id = f"its hub id, {_hub_id(folder)}, or " if folder.name.startswith(_HUB_PREFIX) else ""
        return f"It is a model's folder in the hub cache. Give {by_id}its snapshot: {snapshot}"
    if models := sorted([*folder.glob(f"{_HUB_PREFIX}*"), *folder.glob(f"hub/{_HUB_PREFIX}*")]):
        return f"It is the hub cache. Give a model's hub id, such as {_hub_id(models[0])}."
    return None


def _hub_id(folder: Path) -> str:
    return folder.name.removeprefix(_HUB_PREFIX).replace("--", "/")


def _parent(folder: Path) -> str | None:
    inside = sorted({config.parent for name in _CONFIGS for config in folder.glob(f"*/{name}")})
    steps = {int(step[1]): path for path in inside if (step := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    if steps:
        return f"It is a trainer's output folder. Give one of its checkpoints, such as the last: {steps[max(steps)]}"
    return f"It is the folder above a checkpoint. Give the checkpoint's own, such as {inside[0]}" if inside else None


def _gguf(folder: Path) -> str | None:
    files = sorted(path.name for path in folder.glob("*.gguf"))
    return f"Its weights are GGUF ({files[0]}). {GGUF_ADVICE}" if files else None
