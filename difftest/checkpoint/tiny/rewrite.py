"""Rewrite what transformers saved to look like a published checkpoint, with the keys, names and files of one."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from difftest.checkpoint.architecture import builtin_classes
from difftest.checkpoint.folder import CONFIG, INDEX, SINGLE, read_json, write_json
from difftest.checkpoint.keys import Config
from difftest.checkpoint.layers import text_path, text_section
from difftest.checkpoint.tiny import families, published

_TIED = "tie_word_embeddings"
_CONFIG_CLASS = """\
from transformers import PretrainedConfig


class Config(PretrainedConfig):
    model_type = {!r}

    def __init__(self, **settings):
        for key, value in settings.items():
            if key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
                settings[key] = PretrainedConfig(**value)
        super().__init__(**settings)
"""


def as_published(out: Path, given: Config) -> None:
    config = _config(read_json(out / CONFIG), given)
    if config["model_type"] in families.OWN_CONFIG_CLASS:
        (out / "configuration.py").write_text(_CONFIG_CLASS.format(config["model_type"]), encoding="utf-8")
        config["auto_map"] = {"AutoConfig": "configuration.Config"}
    write_json(out / CONFIG, config)
    # transformers 4 knows this class only by its older name, which transformers 5 knows too.
    tokenizer = out / "tokenizer_config.json"
    write_json(tokenizer, read_json(tokenizer) | {"tokenizer_class": "PreTrainedTokenizerFast"})
    _rename_tensors(out, config)
    _add_files(out, config["model_type"])


def _config(config: Config, given: Config) -> Config:
    text, given_text = text_section(config), given
    for key in text_path(config):
        given_text = given_text.get(key) or {}
    published.add_keys(config, given)
    inherited = {*transformers.PretrainedConfig().to_dict(), "hidden_size"}
    for key, section in config.items():
        if isinstance(section, dict) and section.get("model_type") == "":  # plain settings, as in DBRX's `ffn_config`
            config[key] = {name: section[name] for name in section if name not in inherited}
    if text is not config and _TIED in config and _TIED not in given_text:
        text[_TIED] = config[_TIED]  # transformers reads the outer one, and most engines' text models the inner
    if text is not config and (classes := builtin_classes(text.get("model_type")).get("AutoModelForCausalLM")):
        text["architectures"] = text.get("architectures") or [classes]  # SGLang picks the text model by this key
    if config["model_type"] in families.ONE_POSITION_AXIS:
        text["rope_parameters"] = {key: v for key, v in text["rope_parameters"].items() if not key.startswith("mrope")}
    if architectures := given.get("architectures") or families.ARCHITECTURES.get(config["model_type"]):
        config["architectures"] = [architectures] if isinstance(architectures, str) else architectures
    return config


def _rename_tensors(out: Path, config: Config) -> None:
    renames, transposed = families.renames(config), families.TRANSPOSED.get(config["model_type"])
    if renames or transposed:
        tensors = {name: tensor.clone() for name, tensor in load_file(out / SINGLE).items()}
        tensors |= {
            name: t.mT.contiguous() for name, t in tensors.items() if transposed and re.search(transposed, name)
        }
        for pattern, replacement in renames:
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        save_file(tensors, out / SINGLE, metadata={"format": "pt"})


def _add_files(out: Path, model_type: str) -> None:
    if model_type in families.WITH_INDEX:
        with safe_open(out / SINGLE, "pt") as file:
            write_json(out / INDEX, {"metadata": {}, "weight_map": dict.fromkeys(file.keys(), SINGLE)})
    if folder := families.WEIGHTS_FOLDER.get(model_type):
        (out / folder).mkdir(exist_ok=True)
        shutil.copy(out / SINGLE, out / folder)
    if settings := families.PREPROCESSOR_FILE.get(model_type):
        write_json(out / "preprocessor_config.json", settings)
