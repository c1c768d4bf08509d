"""Make a tiny checkpoint one that embeds, classifies or scores."""

from __future__ import annotations

from pathlib import Path

from transformers.models.auto import modeling_auto

from difftest.checkpoint.folder import write_json
from difftest.checkpoint.keys import Config
from difftest.checkpoint.task import MODULES
from difftest.errors import BadUsage
from difftest.trace.task import POOLING, Task

_LONGEST = 128
_LABELS = {"classify": 3, "score": 1}


def is_encoder(model_type: str) -> bool:
    return model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def implied_by(task: Task, model_type: str) -> Config:
    """Return the config keys for a task. A decoder that embeds keeps its class, as the published ones do."""
    if task not in POOLING or (task == "embed" and not is_encoder(model_type)):
        return {}
    classes = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not (name := (modeling_auto.MODEL_MAPPING_NAMES if task == "embed" else classes).get(model_type)):
        raise BadUsage(f'transformers has no class of the type "{model_type}" for the task "{task}".')
    keys: Config = {"architectures": [name]} | ({"num_labels": _LABELS[task]} if task in _LABELS else {})
    return keys | ({"is_decoder": False} if is_encoder(model_type) else {})


def write_modules(out: Path, config: Config) -> None:
    """Write sentence-transformers' files: an encoder takes the mean, a decoder the last token, and both normalise."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    write_json(out / MODULES, modules)
    write_json(out / "sentence_bert_config.json", {"max_seq_length": _LONGEST})
    mean = is_encoder(config["model_type"])
    (out / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"pooling_mode_mean_tokens": mean, "pooling_mode_lasttoken": not mean}
    write_json(out / "1_Pooling/config.json", {"word_embedding_dimension": config["hidden_size"], **pooling})
