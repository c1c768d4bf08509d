"""Check that a multimodal checkpoint has processor files that match the model."""

from __future__ import annotations

import re
from typing import Any

import transformers

from difftest.checkpoint.architecture import builtin_classes
from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.tokenizer import has_class, token_ids
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.task import task_in
from difftest.findings import Code

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
_TOWER_SECTION = re.compile(r"^((vision|visual|vit|image|audio)\w*_config|visual)$")
_TOWER_TENSOR = re.compile(r"(^|\.)(vision_(tower|model|encoder)|visual|audio_(tower|model|encoder))\.")
_SAME_AS = {
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
}


def check_processor(context: Context, result: CheckResult) -> None:
    contents = context.contents
    evidence = _multimodal(contents)
    if evidence is None or context.text_only:
        return
    result.checked += 1
    settings = contents.json(PROCESSOR)
    nested = any(key in settings for key in ("image_processor", "feature_extractor", "audio_processor", "auto_map"))
    if PREPROCESSOR not in contents.files and not nested and (context.meta or PROCESSOR not in contents.files):
        names = contents.config.get("architectures")
        name = names[0] if isinstance(names, list) and names else contents.config.get("model_type")
        lacks = f"{PROCESSOR} sets up no image processor" if PROCESSOR in contents.files else f"no {PROCESSOR}"
        result.error(
            Code.MISSING_PROCESSOR,
            f"{name} is a multimodal architecture ({evidence}), but the checkpoint has no processor files: "
            f"no {PREPROCESSOR}, and {lacks}.",
            "AutoProcessor then fails, or returns the bare tokenizer, which an engine mistakes for the processor.",
            "Fix: copy them from the original model"
            + (
                "."
                if task_in(contents.config) == "transcribe"
                else ", or use it for text alone, with `modalities: [text]`."
            ),
            file=PREPROCESSOR,
        )
        return
    for file in (PREPROCESSOR, PROCESSOR):
        _classes(contents, file, result)
        if context.meta is not None:
            _grid(contents, file, context.meta.model.config, result)
    _placeholder(contents, result)


def _multimodal(contents: Contents) -> str | None:
    """Return a phrase that says why the model counts as multimodal, or None for a text model."""
    config = contents.config
    classes = builtin_classes(config.get("model_type"))
    text_class = classes.get("AutoModelForCausalLM")
    if len(set(classes.values())) > 1 and config.get("architectures") == [text_class]:
        return None
    if task_in(config) == "transcribe":
        return "it transcribes audio"
    if section := next((key for key in config if _TOWER_SECTION.match(key) and config[key]), None):
        return f"{CONFIG} has a `{section}`"
    if not classes and (tensor := next((name for name in contents.tensors if _TOWER_TENSOR.search(name)), None)):
        return f"it stores {tensor}"
    tower = "a vision" if "AutoModelForImageTextToText" in classes else "an audio"
    return f"transformers builds it with {tower} tower" if classes and not text_class else None


def _classes(contents: Contents, file: str, result: CheckResult) -> None:
    settings = dict(leaves(contents.json(file)))
    if any("auto_map" in key for key in settings) or contents.config.get("auto_map"):
        return
    for key, name in settings.items():
        if key.endswith(("processor_class", "processor_type", "extractor_type")) and name and not has_class(str(name)):
            message = f'`{key}` is "{name}", which transformers {transformers.__version__} does not have.'
            result.not_installed(Code.UNKNOWN_PROCESSOR_CLASS, message, file=file, key=key)


def _grid(contents: Contents, file: str, config: Any, result: CheckResult) -> None:
    """Compare the processor's patch and merge sizes with the vision tower's."""
    tower = getattr(config, "vision_config", None)
    for key, value in leaves(contents.json(file)):
        name = key.removeprefix("image_processor.").removesuffix(".height")
        expected = getattr(tower, _SAME_AS[name], None) if name in _SAME_AS else None
        # Some releases fold the merging of patches into the processor's patch size.
        merged = type(expected) is int and name == "patch_size" and value == expected * _merge(config)
        # Others use the name for the side of a crop, which holds many patches.
        is_crop = type(expected) is int and name == "patch_size" and value in range(16 * expected, 4096, expected or 1)
        if type(value) is int and type(expected) is int and value != expected and not (merged or is_crop):
            result.error(
                Code.PROCESSOR_MISMATCH,
                f"`{key}` in {file} is {value}, but the vision tower is built with {_SAME_AS[name]} {expected}.",
                f"Fix: {wording.edit(key, expected, True)} in {file}.",
                file=file,
                key=key,
            )


def _merge(config: Any) -> int:
    size = getattr(config, "spatial_merge_size", 1)
    return size if type(size) is int else 1


def _placeholder(contents: Contents, result: CheckResult) -> None:
    """Compare the config's image token id with the processor's and the tokenizer's."""
    ordinary, added = token_ids(contents)
    ids = ordinary | added
    key = next((key for key in ("image_token_id", "image_token_index") if type(contents.config.get(key)) is int), None)
    if not ordinary or key is None or (stated := contents.config[key]) < 0:
        return
    token = contents.json(PROCESSOR).get("image_token")
    # Llama 4's processor replaces its marker with other tokens, and config.json has the id of those.
    is_replaced = token == contents.json(PROCESSOR).get("fake_image_token")
    if isinstance(token, str) and token in ids and ids[token] != stated and not is_replaced:
        result.error(
            Code.IMAGE_TOKEN_MISMATCH,
            f"The processor marks an image with {wording.value(token)}, id {ids[token]}, but `{key}` is {stated}.",
            f"Fix: {wording.edit(key, ids[token], True)} in {CONFIG}.",
            file=CONFIG,
            key=key,
        )
    elif stated not in added.values():
        message = f"`{key}` is {stated}, which is not one of the tokenizer's added tokens."
        result.warning(Code.IMAGE_TOKEN_MISMATCH, message, file=CONFIG, key=key)
