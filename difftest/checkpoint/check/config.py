"""Check that the JSON files parse, and that transformers can build a model from the config."""

from __future__ import annotations

import difflib
import re
from typing import Any

import transformers

from difftest.checkpoint.architecture import builtin_classes, first_line
from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG, LfsPointer
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.matching.meta_model import build_meta_model
from difftest.errors import CouldNotTest, stop_if_exhausted
from difftest.findings import Code

READ_BY_LOADERS = (
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_UNCHECKED = "Tensor names and shapes were not compared with the architecture"


def check_config(context: Context, result: CheckResult) -> None:
    contents = context.contents
    for file in (file for file in READ_BY_LOADERS if file in contents.files):
        result.checked += 1
        if problem := contents.json_problem(file):
            code = Code.LFS_POINTER if isinstance(problem, LfsPointer) else Code.INVALID_JSON
            result.error(code, f"{file} {problem}.", file=file)
        elif file.endswith("config.json"):
            _remote_files(context, file, result)
    config = contents.config
    if CONFIG not in contents.files:
        result.error(Code.MISSING_CONFIG, f"There is no {CONFIG}. Copy it from the original model.", file=CONFIG)
    elif contents.json_problem(CONFIG):
        result.gap(f"{_UNCHECKED}, since {CONFIG} cannot be read.")
    elif not isinstance(config.get("model_type"), str) and not config.get("auto_map"):
        message = f"{CONFIG} has no `model_type`, which every loader uses to pick the config class."
        result.error(Code.INVALID_CONFIG, message, file=CONFIG, key="model_type")
    else:
        _build(context, result)
        _architectures(config, result)


def _build(context: Context, result: CheckResult) -> None:
    config = context.contents.config
    try:
        context.meta = build_meta_model(context.contents, context.trust_remote_code)
    except CouldNotTest as reason:
        stop_if_exhausted(reason)
        if not config.get("auto_map"):
            close = difflib.get_close_matches(config["model_type"], transformers.CONFIG_MAPPING.keys(), 1, 0.85)
            hint = f'Did you mean "{close[0]}"?' if close and close[0] != config["model_type"] else ""
            lines = (str(reason), hint or "A newer transformers, or an engine's own code, may have one.")
            result.not_installed(Code.UNKNOWN_ARCHITECTURE, *lines, file=CONFIG, key="model_type")
        result.gap(f"{_UNCHECKED}. {reason}")
    except Exception as error:  # config classes and constructors reject settings with exceptions of every type
        stop_if_exhausted(error)
        cause = first_line(error)
        if isinstance(error, ImportError) or config.get("auto_map"):
            # Remote code may need other packages, or accept settings that transformers' class does not.
            result.not_installed(
                Code.CANNOT_BUILD, f"The model cannot be built in this installation: {cause}", file=CONFIG
            )
        else:
            message = f"transformers {transformers.__version__} cannot build a model from {CONFIG}: {cause}"
            result.error(Code.INVALID_CONFIG, message, file=CONFIG, key=_key_named(config, cause))
        result.gap(f"{_UNCHECKED}, since it could not be built.")


def _key_named(config: dict[str, Any], cause: str) -> str | None:
    """Return the config key that an error message mentions, by name or else by value."""
    words = set(re.findall(r"\w+", cause))
    settings = dict(leaves(config))
    by_name = (key for key in settings if key.rpartition(".")[2] in words and "_" in key)
    by_value = (key for key, value in settings.items() if isinstance(value, str) and f"'{value}'" in cause)
    return next(by_name, None) or next(by_value, None)


def _architectures(config: dict[str, Any], result: CheckResult) -> None:
    names, place = config.get("architectures"), {"file": CONFIG, "key": "architectures"}
    if not isinstance(names, list) or not names:
        message = f"{CONFIG} has no `architectures` list, which the engines use to pick a class."
        result.warning(Code.NO_ARCHITECTURES, message, **place)
        return
    if config.get("auto_map") or config["model_type"] not in transformers.CONFIG_MAPPING:
        return
    if names[0] in builtin_classes(config["model_type"]).values():
        return
    named = getattr(transformers, str(names[0]), None)
    class_type = getattr(getattr(named, "config_class", None), "model_type", None)
    if named is None:
        message = f"transformers {transformers.__version__} has no class {names[0]}. An engine may have one."
        result.not_installed(Code.UNKNOWN_ARCHITECTURE, message, **place)
    elif class_type and class_type not in (value for key, value in leaves(config) if key.endswith("model_type")):
        result.warning(
            Code.ARCHITECTURE_MISMATCH,
            f'`architectures` names {names[0]}, a "{class_type}" class, but `model_type` is "{config["model_type"]}".',
            "transformers uses the type and the engines use the class, so they may build different models.",
            **place,
        )


def _remote_files(context: Context, file: str, result: CheckResult) -> None:
    if absent := _absent_modules(context.contents, context.contents.json(file).get("auto_map")):
        report = result.error if context.trust_remote_code else result.warning
        report(
            Code.MISSING_REMOTE_CODE,
            f"`auto_map` in {file} names code that the checkpoint lacks: {wording.some(absent)}.",
            "Copy it from the original model, or remove `auto_map`.",
            file=file,
            key="auto_map",
        )


def _absent_modules(contents: Contents, auto_map: Any) -> list[str]:
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    # A name with "--" points into another repository.
    modules = {f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name}
    return sorted(modules - set(contents.files))
