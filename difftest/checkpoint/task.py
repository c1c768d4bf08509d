"""Find a checkpoint's task from its files. Imports no torch."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from difftest.checkpoint.files import read_config
from difftest.trace.task import Task

MODULES = "modules.json"
"""sentence-transformers' list of the modules that an input goes through."""

_CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$|RewardModel$")
_BASE_MODEL = re.compile(r"(?<!Head)(?<!LM)(?<!Chat)Model$|ForMaskedLM$|ForPreTraining$")


def task_of(folder: Path) -> Task:
    """Return the task that config.json implies. A generative one embeds if sentence-transformers saved it."""
    task = task_in(read_config(folder))
    return "embed" if task == "generate" and (folder / MODULES).is_file() else task


def task_in(config: dict[str, Any]) -> Task:
    """Return the task of the class that a config names."""
    name = architecture(config)
    if _CLASSIFIER.search(name):
        return "score" if name.endswith("SequenceClassification") and label_count(config) == 1 else "classify"
    if config.get("is_encoder_decoder") and "num_mel_bins" in config:
        return "transcribe"
    remote = config.get("auto_map")
    generates = isinstance(remote, dict) and "AutoModelForCausalLM" in remote
    return "embed" if _BASE_MODEL.search(name) and not generates else "generate"


def architecture(config: dict[str, Any]) -> str:
    """Return the name of the config's model class, or an empty string."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def label_count(config: dict[str, Any]) -> int:
    labels, count = config.get("id2label"), config.get("num_labels")
    return count if type(count) is int else len(labels) if isinstance(labels, dict) else 2
