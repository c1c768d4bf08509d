"""List the differences from the original model's files. A change may be intended, so each is a warning."""

from __future__ import annotations

import difflib
import re
from typing import Any

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.processor import PREPROCESSOR, PROCESSOR
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.template import templates
from difftest.checkpoint.check.tokenizer import GENERATION, SETTINGS, VOCABULARY, token_ids
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.keys import leaves
from difftest.findings import Code

_BOOKKEEPING = re.compile(
    r"(^|\.)(_\w+|transformers_version|quantization_config|compression_config|added_tokens_decoder|chat_template"
    r"|name_or_path|is_local|local_files_only|backend)(\.|$)"
)
# The same setting, as transformers 4 and 5 spell it.
_RENAMED_KEYS = (
    (r"torch_dtype$", "dtype"),
    (r"rope_(scaling|parameters)\.(rope_)?type$", "rope_type"),
    (r"rope_(scaling|parameters)\.", ""),
    (r"_token\.content$", "_token"),
)
_EMPTY_VALUES: tuple[Any, ...] = (None, "default", {}, [])
_MAX_KEYS = 12


def check_changes(context: Context, result: CheckResult) -> None:
    current, original = context.contents, context.original
    if original is None:
        return
    if not original.config:
        result.gap(f"The original has no readable {CONFIG}, so changes from it were not listed.")
        return
    for file in (CONFIG, GENERATION, SETTINGS):
        _settings(file, current.json(file), original.json(file), result)
    processor_file = PROCESSOR if PROCESSOR in current.files else PREPROCESSOR
    _settings(processor_file, _processor(current), _processor(original), result)
    _vocabulary(current, original, result)
    _template(current, original, result)


def _processor(contents: Contents) -> dict[str, Any]:
    """Return the processor settings as transformers 5 nests them in one file. transformers 4 uses three files."""
    parts = {"image_processor": PREPROCESSOR, "video_processor": "video_preprocessor_config.json"}
    return {key: contents.json(file) for key, file in parts.items() if contents.json(file)} | contents.json(PROCESSOR)


def _settings(file: str, current: dict[str, Any], original: dict[str, Any], result: CheckResult) -> None:
    if not original:
        return
    result.checked += 1
    if not current:
        result.warning(
            Code.LOST_FILE, f"The original has the settings of {file}, and this checkpoint has none.", file=file
        )
        return
    now, before = _comparable(current), _comparable(original)
    changes = []
    for name, (key, value) in before.items():
        old = wording.value(value)
        if name not in now:
            changes.append((Code.LOST_KEY, key, f"{file} has lost `{key}`, which is {old} in the original."))
        elif now[name][1] != value:
            message = f"`{key}` in {file} is {wording.value(now[name][1])}; the original has {old}."
            changes.append((Code.CHANGED_KEY, now[name][0], message))
    for code, key, message in changes[:_MAX_KEYS]:
        result.warning(code, message, file=file, key=key)
    if rest := [key for _, key, _ in changes[_MAX_KEYS:]]:
        result.warning(Code.CHANGED_KEY, f"Also lost or changed in {file}: {', '.join(rest)}.", file=file, key=rest[0])
    if new := {key: value for name, (key, value) in now.items() if name not in before}:
        listed = wording.some([f"`{key}: {wording.value(value)}`" for key, value in new.items()], _MAX_KEYS)
        result.warning(
            Code.ADDED_KEY, f"{file} has keys that the original lacks: {listed}.", file=file, key=next(iter(new))
        )


def _comparable(content: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Map each setting's release-independent name to its key as written and its value."""
    settings = {}
    for key, value in leaves(content):
        name = key
        for old, new in _RENAMED_KEYS:
            name = re.sub(old, new, name)
        empty = value in _EMPTY_VALUES and (value is not None or "rope" in key or "token" in key)
        if not _BOOKKEEPING.search(key) and not empty and not re.search(r"_token\.\w+$", name):
            settings[name] = (key, value)
    return settings


def _vocabulary(current: Contents, original: Contents, result: CheckResult) -> None:
    now, before = ({**ordinary, **added} for ordinary, added in (token_ids(current), token_ids(original)))
    if not now or not before:
        return
    result.checked += 1
    if moved := [token for token in before | now if now.get(token) != before.get(token)]:
        listed = wording.some([wording.value(token) for token in moved])
        message = f"{wording.count(len(moved), 'token')} added, removed or renumbered since the original: {listed}."
        result.warning(Code.CHANGED_TOKENIZER, message, file=VOCABULARY)
    if not current.json(VOCABULARY) or not original.json(VOCABULARY):
        return
    steps = {step: (current.json(VOCABULARY).get(step), original.json(VOCABULARY).get(step)) for step in _STEPS}
    steps["model.merges"] = (_merges(current), _merges(original))
    for step, (new, old) in steps.items():
        if new != old:
            message = f"`{step}` in {VOCABULARY} is {wording.value(new)}; the original has {wording.value(old)}."
            result.warning(Code.CHANGED_TOKENIZER, message, file=VOCABULARY, key=step)


_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder", "truncation", "padding")


def _merges(contents: Contents) -> list[str]:
    merges = contents.json(VOCABULARY)["model"].get("merges") or []
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def _template(current: Contents, original: Contents, result: CheckResult) -> None:
    file, now = next(iter(templates(current).items()), (None, ""))
    old_file, before = next(iter(templates(original).items()), (None, ""))
    if file and not old_file:
        result.warning(Code.CHANGED_TEMPLATE, f"{file} has a chat template, and the original has none.", file=file)
    elif old_file and not file:
        message = f"The original has a chat template in {old_file}, and this checkpoint has none."
        result.warning(Code.LOST_TEMPLATE, message, file=old_file)
    elif now.strip() != before.strip():
        lines = difflib.unified_diff(before.splitlines(), now.splitlines(), n=0, lineterm="")
        shown = [line[:120] for line in list(lines)[3:] if not line.startswith("@@")][:4]
        result.warning(
            Code.CHANGED_TEMPLATE, f"The chat template in {file} differs from the original's:", *shown, file=file
        )
