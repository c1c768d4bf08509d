"""The engine arguments that change what the model is. The reference is given them too."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.case import Case, Setup
from difftest.case.setups import REFERENCE
from difftest.case.text_file import is_file
from difftest.checkpoint.overlay import Overlay
from difftest.errors import BadUsage, CouldNotTest
from difftest.registry import DEFAULT_ENGINES

_NAMES = {
    "config": ("hf_overrides", "json_model_override_args"),
    "config_from": ("hf_config_path",),
    "tokenizer": ("tokenizer", "tokenizer_path"),
    "tokenizer_revision": ("tokenizer_revision",),
    "chat_template": ("chat_template",),
    "image_settings": ("mm_processor_kwargs", "mm_process_config"),
    "template_defaults": ("default_chat_template_kwargs",),
}
"""Each change, with its argument as vLLM and as SGLang spell it."""
_MAPPINGS = ("config", "image_settings", "template_defaults")


@dataclass(frozen=True)
class ModelArguments:
    overlay: Overlay = field(default_factory=Overlay)
    template_defaults: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict, compare=False)
    """The arguments, by the engine's names."""

    @classmethod
    def of(cls, setup: Setup) -> ModelArguments:
        args = setup.args if setup.engine in DEFAULT_ENGINES else {}
        names = {change: name for change, spellings in _NAMES.items() for name in spellings if args.get(name)}
        values = {change: _value(change, name, setup) for change, name in names.items()}
        given = {name: args[name] for change, name in names.items() if values[change]}
        defaults = values.pop("template_defaults", {})
        return cls(Overlay(**values), defaults, given)

    @classmethod
    def shared(cls, case: Case) -> ModelArguments:
        """Return those that all the setups have. `runner.variants` gives any other setup a case of its own."""
        try:
            first, *others = map(cls.of, case.candidates)
        except (BadUsage, CouldNotTest):
            return cls()
        return first if all(other == first for other in others) else cls()


def engine_args(setup: Setup) -> dict[str, Any]:
    """Return the `args` without those for the server, and without a dtype, which has become the run's own."""
    if setup.engine not in DEFAULT_ENGINES:
        return setup.args
    own_dtype = ("dtype",) if setup.name != REFERENCE else ()
    others = (*own_dtype, *((setup.command and setup.command.server_only) or ()))
    return {name: value for name, value in setup.args.items() if name not in others}


def template_text(value: str) -> str | None:
    """Return the Jinja template that `value` names or is. Return None for one that is built into an engine."""
    if not is_file(Path(value)):
        return value if any(mark in value for mark in "{}\n") else None
    try:
        return None if value.endswith(".json") else Path(value).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise CouldNotTest(f"{value}: the chat template cannot be read: {error}.") from None


def _value(change: str, name: str, setup: Setup) -> Any:
    value = setup.args[name]
    if change == "chat_template":
        if (text := template_text(str(value))) is None:
            problem = f'"{name}" of {setup.name} is not a Jinja template or its file, so the reference cannot use it.'
            raise CouldNotTest(f"{problem} Give such a file, or remove it.")
        return text
    if change not in _MAPPINGS:
        return str(value)
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadUsage(f'"{name}" of {setup.name} must be a mapping or a JSON object, such as {{"key": 1}}.')
    return value.get("image") or {} if name == "mm_process_config" else value
