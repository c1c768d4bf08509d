"""Build a small checkpoint of a transformers architecture from its model type alone."""

from __future__ import annotations

import copy
import difflib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from difftest.checkpoint.architecture import builtin_classes, first_line, model_class, on_meta, silenced
from difftest.checkpoint.folder import CONFIG, read_json
from difftest.checkpoint.keys import Config, merged, with_value
from difftest.checkpoint.layers import LAYER_COUNTS, keep_layers, layer_count, text_path, text_section
from difftest.checkpoint.task import task_in
from difftest.checkpoint.tiny import audio, families, pooling, rewrite
from difftest.checkpoint.tiny.defaults import VOCABULARY, as_arguments, is_derived, small_settings
from difftest.checkpoint.tiny.depth import kinds, one_of_each
from difftest.checkpoint.tiny.processor import image_tokens, vision_processor
from difftest.checkpoint.tiny.rotary import fitted_rotary
from difftest.checkpoint.tiny.tokenizer import byte_tokenizer, encoder_tokenizer
from difftest.checkpoint.tiny.weights import reseed
from difftest.errors import BadUsage, CouldNotTest, DifftestError, stop_if_exhausted
from difftest.trace.task import POOLING, Task

_MAX_PARAMETERS = 500_000_000
_LONGEST_PREFIX = 6


def write(model_type: str, given: Config, out: Path, task: Task) -> None:
    model_type, implied = families.ALIASES.get(model_type, (model_type, {}))
    implied = families.SUB_TYPES.get(model_type, implied) | pooling.implied_by(task, model_type)
    if not builtin_classes(model_type) and "architectures" not in implied:
        raise BadUsage(_unknown_type(model_type))
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        with silenced(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _write(config_class, as_arguments(config_class, merged(implied, given)), out)
        if task == "embed":
            pooling.write_modules(out, read_json(out / CONFIG))
    except DifftestError:
        raise
    except (OSError, SafetensorError) as error:
        raise CouldNotTest(f"Cannot write a tiny {model_type} to {out}: {first_line(error)}") from error
    except Exception as error:  # config classes and constructors reject settings with exceptions of every type
        stop_if_exhausted(error)
        if given:
            raise BadUsage(
                f"transformers cannot build a tiny {model_type} with this config: {first_line(error)}"
            ) from error
        raise CouldNotTest(
            f"difftest cannot shrink the defaults of {model_type}: {first_line(error)}\n"
            "Give the sizes under `config`, or start from a real checkpoint with `difftest tiny`."
        ) from error


def _write(config_class: Any, given: Config, out: Path) -> None:
    tower = (given.get("vision_config") or {}).get("model_type", "")
    given = merged(families.TOWERS.get((config_class.model_type, tower), {}), given)
    settings = small_settings(config_class, given)
    settings = _with_few_layers(config_class, settings, given)
    draft = _configured(config_class, settings, given)
    model = on_meta(draft)
    _refuse_large(model)
    saved = draft.to_dict()
    settings = merged(settings, _replaced({}, text_path(saved), fitted_rotary(text_section(saved), model)))
    vocabulary = text_section(saved).get("vocab_size") or VOCABULARY
    generation: Config = {}
    if task_in(saved) == "transcribe":
        processor, token_ids, generation = audio.whisper_processor(saved, vocabulary)
        settings = merged(settings, token_ids)
    elif saved.get("vision_config") or saved.get("audio_config"):
        settings = merged(settings, image_tokens(saved))
        class_token = any(re.search("class_embedding|cls_token", name) for name in model.state_dict())
        described = _configured(config_class, settings, given).to_dict()
        processor, token_ids = vision_processor(described, vocabulary, class_token)
        settings = merged(settings, token_ids)
    else:
        encodes = task_in(saved) in POOLING and pooling.is_encoder(config_class.model_type)
        processor = encoder_tokenizer(vocabulary, saved) if encodes else byte_tokenizer(vocabulary)
    config = _configured(config_class, settings, given)
    model = model_class(config).from_config(config, dtype=torch.float32)
    reseed(model)
    if generation:
        model.generation_config.update(allow_custom_entries=True, _from_model_config=False, **generation)
    model.to(getattr(torch, given.get("dtype") or given.get("torch_dtype") or "float32")).save_pretrained(out)
    processor.save_pretrained(out)
    rewrite.as_published(out, given)


def _configured(config_class: Any, settings: Config, given: Config) -> Any:
    """Build the config from ``settings``, overridden by the user's ``given``."""
    arguments = merged(settings, given)
    text = text_section(arguments)
    if "rope_scaling" in text_section(given) or "rope_theta" in text_section(given):
        # transformers ignores these older keys if rope_parameters is set.
        base = text_section(settings).get("rope_parameters", {})
        if base and text.get("rope_parameters") == base:
            theta = {"rope_theta": text["rope_theta"]} if "rope_theta" in text else {}
            text["rope_parameters"] = base | (text.pop("rope_scaling", None) or {}) | theta
    return config_class(**copy.deepcopy(arguments))


def _with_few_layers(config_class: Any, settings: Config, given: Config) -> Config:
    """Return settings for one layer of each kind, or for as many layers as ``given`` asks for."""
    if "layer_types" in families.SETTINGS.get(config_class.model_type, {}) and not layer_count(given):
        return settings
    default = config_class(**copy.deepcopy(settings))
    path, count = text_path(default.to_dict()), layer_count(default.to_dict())
    if count is None:
        return settings
    text_class = type(_at(default, path))
    given_text = as_arguments(text_class, _at(given, path))
    listed = [len(value) for key, value in given_text.items() if _lists_layers(key, value)]
    wanted = layer_count(given_text) or next(iter(listed), None)
    if wanted and (listed or wanted >= count):
        deep, kept = default, [layer % count for layer in range(wanted)]
    else:
        probed = {key: value for key, value in given_text.items() if key not in LAYER_COUNTS}
        deep = _configured(config_class, settings, _replaced(given, path, probed))
        kept = _layers_to_keep(deep, count, wanted)
    before = text_section(deep.to_dict())
    after = keep_layers(before, kept, count)
    if any(after.get(key) != before.get(key) for key in given_text if key not in LAYER_COUNTS) and not listed:
        kept = list(range(wanted or kept[-1] + 1))  # given settings use layer indices, so do not renumber
        after = keep_layers(before, kept, count)
    # If the kept layers are a prefix, the class can derive its per-layer lists, which then follow the given settings.
    moved = kept != list(range(len(kept))) and not listed
    base = _at(settings, path)
    changes = {
        key: value
        for key, value in after.items()
        if value != before.get(key) and (moved or key in base or key in LAYER_COUNTS or not is_derived(text_class, key))
    }
    return _replaced(settings, path, base | changes)


def _lists_layers(key: str, value: Any) -> bool:
    return isinstance(value, list | str) and bool(re.search(r"layer_types$|block_type$|override_pattern$", key))


def _layers_to_keep(config: Any, count: int, wanted: int | None) -> list[int]:
    model = on_meta(config)
    facts: dict[str, Hashable] = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        flags = [(key, value) for key, value in vars(module).items() if isinstance(value, bool) or "window" in key]
        facts[f"{name}."] = repr((type(module).__name__, flags))
    signatures = kinds(text_section(config.to_dict()), count, facts)
    firsts = one_of_each(signatures, wanted or 2)
    periodic = any(
        re.search("period|interval|freq$", key) and type(v) is int and v > 1 for key, v in vars(config).items()
    )
    # A prefix agrees with every rule of the form "each nth layer", in transformers and in the engines.
    if periodic or firsts[-1] < (wanted or _LONGEST_PREFIX) or len(firsts) > (wanted or count):
        return list(range(wanted or firsts[-1] + 1))
    return firsts


def _at(config: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        config = (config.get(key) or {}) if isinstance(config, dict) else getattr(config, key)
    return config


def _replaced(config: Config, path: tuple[str, ...], section: Config) -> Config:
    return with_value(config, ".".join(path), section) if path else section


def _refuse_large(model: Any) -> None:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    if sum(sizes.values()) > _MAX_PARAMETERS:
        largest = max(sizes, key=lambda name: sizes[name])
        raise ValueError(f"it would have {sum(sizes.values()):,} parameters, {sizes[largest]:,} of them in {largest}.")


def _unknown_type(model_type: str) -> str:
    known = [name for name in [*transformers.CONFIG_MAPPING.keys(), *families.ALIASES] if builtin_classes(name)]
    close = difflib.get_close_matches(model_type.lower(), [*known, *families.ALIASES], n=1, cutoff=0.5)
    hint = f'Did you mean "{close[0]}"?' if close else 'Give the model_type of a config.json, such as "llama".'
    return f'transformers {transformers.__version__} has no text generator of the type "{model_type}". {hint}'
