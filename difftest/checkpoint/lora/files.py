"""Recognise, find and download an adapter's folder. Imports no torch."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from difftest.checkpoint.files import local_folder
from difftest.checkpoint.folder import CONFIG, listing, read_json
from difftest.errors import BadUsage
from difftest.folder_kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter

_METHODS = "difftest compares only plain LoRA. Merge the adapter with peft's merge_and_unload, and test the result."
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias on lora_B",
    "megatron_config": "Megatron's layers",
    "target_parameters": "LoRA on experts or other bare parameters",
    "trainable_token_indices": "trainable tokens",
}
"""The keys of adapter_config.json that turn on something other than ``scale * B @ A`` on a module."""
_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal")
"""The named initialisations that leave the base weights alone. peft repeats the others whenever it loads an adapter."""


def fetch(source: str, revision: str | None = None) -> Path:
    """Return the local folder of an adapter given as a path or a hub id, downloading it if needed."""
    if os.path.isdir(source):  # noqa: PTH112 (Path's raises on a long text)
        return Path(source).resolve()
    if folder := local_folder(source):
        return folder
    from difftest.checkpoint import hub

    try:
        repository = hub.repository(source, revision)
    except hub.Unreachable:
        if (folder := hub.cached(source, revision, ADAPTER_CONFIG)) and weights_file(listing(folder)):
            return folder
        raise
    if ADAPTER_CONFIG not in repository.files:
        raise BadUsage(f"{source} has no {ADAPTER_CONFIG} on the hub, so it is not an adapter.")
    weights = filter(None, [weights_file(repository.files)])
    return repository.download([ADAPTER_CONFIG, "added_tokens.json", *weights])


def base_of(folder: Path) -> tuple[str, str | None]:
    """Return the folder or hub id of an adapter's base model, and its revision."""
    try:
        return base_of_adapter(folder)
    except ValueError as problem:
        raise BadUsage(str(problem)) from None


def refuse_mixed(folder: Path) -> None:
    """Raise `BadUsage` if a checkpoint's folder also holds an adapter, which transformers alone would apply."""
    if (folder / ADAPTER_CONFIG).exists():
        raise BadUsage(
            f"{folder} holds both a model ({CONFIG}) and an adapter ({ADAPTER_CONFIG}). transformers would apply the "
            'adapter, and the engines would not. Move the adapter to its own folder, and name that with "lora".'
        )


def weights_file(files: Collection[str]) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in files), None)


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / ADAPTER_CONFIG)


def unsupported(config: dict[str, Any]) -> str | None:
    """Return why difftest cannot judge an adapter with this config, or None if it can."""
    start = config.get("init_lora_weights")
    found = [f'{what} ("{key}")' for key, what in _VARIANTS.items() if config.get(key)]
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        found = [f'the method {config["peft_type"]} ("peft_type")']
    if config.get("bias") not in (None, "none"):
        found.append('trained biases ("bias")')
    if isinstance(start, str) and start.lower() not in _KEEP_THE_BASE:
        found.append(f'the initialisation {start} ("init_lora_weights")')
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        found.append(f'the task {config["task_type"]} ("task_type")')
    return f"It uses {' and '.join(found)}. {_METHODS}" if found else None
