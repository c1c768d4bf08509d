"""Build a vision model's processor, configured for a small vision tower."""

from __future__ import annotations

import inspect
import re
from typing import Any

import transformers
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from difftest.checkpoint.keys import Config
from difftest.checkpoint.tiny import audio, families, family_processors
from difftest.checkpoint.tiny.defaults import PATCHES_PER_SIDE, TOKEN_KEY
from difftest.checkpoint.tiny.tokenizer import byte_tokenizer, chat_template

_LITERAL = re.compile(r"""["'](<[\w|/:\-]+>|\[[A-Z_]+\])["']""")
_TEXT_ROLES = {"pad", "bos", "eos", "unk", "sep", "cls", "mask", "add_bos", "add_eos"}
_TILES, _MAX_TILES = 6, 4
_MERGE_KEYS = ("spatial_merge_size", "merge_kernel_size", "merge_size")


def vision_processor(config: Config, vocabulary: int, class_token: bool) -> tuple[Any, Config]:
    """Return the processor for ``config``, and the ids of its placeholder tokens by config key."""
    tower = config.get("vision_config") or {}
    # A generic wrapper, such as LLaVA, uses its tower's processor if the tower has one.
    own: str = config["model_type"]
    is_wrapper = (own, tower.get("model_type")) in families.TOWERS
    family: str = tower["model_type"] if is_wrapper else family_processors.PROCESSOR_OF.get(own, own)
    processor_class = getattr(transformers, _entry(processing_auto.PROCESSOR_MAPPING_NAMES, family, tower))
    roles = {key: match[1] for key in config if (match := TOKEN_KEY.match(key)) and match[1] not in _TEXT_ROLES}
    tokenizer = _tokenizer(processor_class, vocabulary, [f"<|{role}|>" for role in roles.values()])
    facts = _facts(config, tower, class_token)
    taken = inspect.signature(processor_class.__init__).parameters
    arguments = {name: facts[name] for name in taken if name in facts}
    arguments |= {name: tokenizer for name in taken if name.endswith("tokenizer")}
    for name, table in (
        ("image_processor", image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES),
        ("video_processor", video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES),
    ):
        if name in taken:
            arguments[name] = _media_processor(
                _entry(table, family, tower), facts, family_processors.IMAGE_SETTINGS.get(family, {})
            )
    # Published checkpoints normalise frames as they do images, though the two classes' defaults may differ.
    for key in ("image_mean", "image_std") if {"image_processor", "video_processor"} <= arguments.keys() else ():
        setattr(arguments["video_processor"], key, getattr(arguments["image_processor"], key, None))
    for key, value in family_processors.ENGINES_IMAGE_SETTINGS.get(family, {}).items():
        setattr(arguments["image_processor"], key, value)
    if "image_processor.image_seq_length" in inspect.getsource(processor_class.__init__):
        arguments["image_processor"].image_seq_length = facts["image_seq_length"]
    extractors = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
    if "feature_extractor" in taken and (config.get("audio_config") or family in extractors):
        arguments["feature_extractor"] = audio.feature_extractor(
            getattr(transformers, _entry(extractors, family, tower)), config.get("audio_config") or {}
        )
    processor = processor_class(**arguments)
    tokens = {role: _token(processor, role) for role in roles.values()}
    image, video = (_placeholder(processor, kind) for kind in ("image", "video"))
    if "vision_start" in tokens:
        image, video = (tokens["vision_start"] + token + tokens.get("vision_end", "") for token in (image, video))
    if processor_class.__name__ in family_processors.ENCLOSED:
        image = _token(processor, "image_start") + image + _token(processor, "image_end")
    video = family_processors.VIDEO_MARKS.get(processor_class.__name__, "{}").format(video)
    processor.chat_template = tokenizer.chat_template = chat_template(image, audio.placeholder(processor), video)
    by_key = {key: tokens[role] for key, role in roles.items()} | family_processors.TOKEN_OF.get(family, {})
    return processor, {key: tokenizer.convert_tokens_to_ids(token) for key, token in by_key.items()}


def _placeholder(processor: Any, kind: str) -> str:
    """Return the token that stands for an image or a video in a prompt, before the processor expands it."""
    names = (f"{kind}_placeholder_token", f"{kind}_token")
    return str(next(filter(None, (getattr(processor, name, None) for name in names)), ""))


def image_tokens(config: Config) -> Config:
    """Return new values for the keys that state how many tokens an image becomes."""
    facts = _facts(config, config.get("vision_config") or {}, False)
    side, count = facts["side"], facts["image_seq_length"]
    values = {
        "image_seq_length": count,
        "mm_tokens_per_image": count,
        "image_grid_pinpoints": [[side, 2 * side], [2 * side, side]],
    }
    return {key: value for key, value in values.items() if config.get(key)}


def _entry(table: Any, family: str, tower: Config) -> Any:
    """Look up ``family``, then its tower's family, then its prefixes, such as qwen3_vl for qwen3_vl_moe."""
    words = family.split("_")
    names = [family, tower.get("model_type", "").removesuffix("_vision")]
    names += ["_".join(words[:length]) for length in range(len(words) - 1, 0, -1)]
    if found := next((table[name] for name in names if name in table), None):
        return found
    raise ValueError(f"transformers lists no processor for {family}.")


def _tokenizer(processor_class: Any, vocabulary: int, fallbacks: list[str]) -> Any:
    """Build a tokenizer with every token that the processor's source hard-codes or reads from the tokenizer."""
    source = inspect.getsource(inspect.getmodule(processor_class) or processor_class)
    asked = set(re.findall(r"tokenizer\.(\w+)_token\b", source)) - _TEXT_ROLES
    optional = set(re.findall(r"""(?:has|get)attr\(\s*tokenizer,\s*["'](\w+)_token["']""", source))
    named = {f"{role}_token": f"<{role}_token>" for role in sorted(asked - optional)}
    tiles = [f"<row_{row + 1}_col_{column + 1}>" for row in range(_TILES) for column in range(_TILES)]
    spelled = [*sorted(set(_LITERAL.findall(source))), *(tiles if "<row_" in source else []), *fallbacks]
    spelled += [value for name, value in vars(processor_class).items() if name.endswith("_TOKEN")]
    spelled += family_processors.UNNAMED_TOKENS.get(processor_class.__name__, [])
    tokenizer = byte_tokenizer(vocabulary, spelled, named | family_processors.TOKENS.get(processor_class.__name__, {}))
    if processor_class.__name__ in family_processors.WITHOUT_BOS:
        tokenizer.backend_tokenizer.post_processor = None
    return tokenizer


def _token(processor: Any, role: str) -> str:
    vocabulary = processor.tokenizer.get_vocab()
    named = [getattr(owner, f"{role}_token", None) for owner in (processor.tokenizer, processor)]
    return next(str(token) for token in (*named, f"<|{role}|>") if str(token) in vocabulary)


def _facts(config: Config, tower: Config, class_token: bool) -> Config:
    """Return the model's settings that processors need, under the processors' argument names."""
    both = {key: value for key, value in (tower | config).items() if value is not None}
    patch = _side(both.get("patch_size", 16))
    side = _side(both.get("image_size", PATCHES_PER_SIDE * patch))
    merge = _side(next((both[key] for key in _MERGE_KEYS if key in both), 1))
    pooling = both.get("scale_factor", 1) / both.get("downsample_ratio", 1)
    tokens = int(side // patch / pooling) ** 2
    if "mm_tokens_per_image" in config:
        tokens = min(config["mm_tokens_per_image"], max(1, tokens // 4))
    shared = (
        "temporal_patch_size",
        "vision_feature_select_strategy",
        "image_grid_pinpoints",
        "downsample_factor",
        "downsample_rate",
    )
    copied = {key: both[key] for key in shared if key in both}
    return {"vision_feature_select_strategy": "default" if class_token else "full", **copied} | {
        "max_patches": _MAX_TILES,
        "side": side,
        "patch_size": patch,
        "merge_size": merge,
        "spatial_merge_size": merge,
        "image_seq_length": tokens,
        "image_seq_len": tokens,
        "num_image_tokens": tokens,
        "num_additional_image_tokens": int(class_token),
    }


def _media_processor(names: Any, facts: Config, fixed: Config) -> Any:
    names = list(names.values()) if isinstance(names, dict) else [names] if isinstance(names, str) else list(names)
    media_class = getattr(transformers, min(filter(None, names), key=len))  # the shortest is the default backend
    default = media_class(**{key: value for key, value in fixed.items() if hasattr(media_class, key)}).to_dict()
    settings = {key: facts[key] for key in facts if default.get(key) is not None}
    if isinstance(default.get("patch_size"), dict):
        settings["patch_size"] = dict.fromkeys(default["patch_size"], facts["patch_size"])
    for key in ("size", "crop_size", "max_image_size"):
        if isinstance(default.get(key), dict):
            tiled = key == "size" and isinstance(default.get("max_image_size"), dict)
            settings[key] = _fitted_size(default[key], facts["side"] * (2 if tiled else 1), facts)
    return media_class(**settings | {key: value for key, value in fixed.items() if key in default})


def _fitted_size(size: dict[str, int], side: int, facts: Config) -> dict[str, int]:
    if size.get("shortest_edge") and (size.get("longest_edge") or 0) > 10_000:  # these are areas, despite their names
        cell = facts["patch_size"] * facts["merge_size"]
        return {"shortest_edge": (2 * cell) ** 2, "longest_edge": (6 * cell) ** 2}
    return {key: side for key, value in size.items() if value is not None}


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size[0]
