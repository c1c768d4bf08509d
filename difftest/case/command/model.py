"""A setup's `command`, as the runner receives it."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

FLAG = re.compile(r"--?[A-Za-z]")
_PATH_NAME = re.compile(r"(^|[_.])(model|tokenizer|paths?|template|plugin|file|lora_modules)$|^generation_config$")
_SHORT_NAMES = {"tp": "tp_size", "pp": "pp_size", "dp": "dp_size"}


class Command(BaseModel):
    """The options of a launch line. Once the engine has parsed `words` and `config`, they are the setup's `args`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = None
    """The absolute folder or the hub id that the line names. It is not among the `words`."""
    words: tuple[str, ...] = Field(default=(), repr=False)
    config: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The content of its ``--config`` file."""
    overridden: dict[str, str] = Field(default_factory=dict)
    """Each option or variable that the engine is not given -> why."""
    server_only: tuple[str, ...] | None = None
    """The `args` that only the server is given. None until the engine has parsed the line."""
    api_keys: tuple[str, ...] = Field(default=(), repr=False, exclude=True)
    """Kept only to be redacted. No engine is given them."""

    def options(self) -> dict[str, Any]:
        """Return a rough reading of the options, for what the driver must know before it can ask the engine."""
        found = {option_name(key): value for key, value in self.config.items()}
        for flag, *values in grouped(self.words):
            values = [flag.partition("=")[2]] if "=" in flag else values
            read = [*map(_from_json, values)]
            found[option_name(flag)] = read[0] if len(read) == 1 else read or True
        return {_SHORT_NAMES.get(name, name): value for name, value in found.items()}

    def map_files(self, to: Callable[[Path], Path]) -> Self:
        def moved(text: str) -> str:
            return str(to(Path(text))) if text.startswith("/") and os.path.lexists(text) else text

        return self.map_paths(moved).model_copy(update={"model": self.model and moved(self.model)})

    def map_paths(self, to: Callable[[str], str]) -> Self:
        """Return a copy with `to` applied to the value of each option that takes a path."""
        words: list[str] = []
        for flag, *values in grouped(self.words):
            start, equals, value = flag.partition("=")
            words += [start + equals + _mapped(option_name(flag), value, to), *_mapped(option_name(flag), values, to)]
        config = {key: _mapped(option_name(key), value, to) for key, value in self.config.items()}
        return self.model_copy(update={"words": tuple(words), "config": config})


def option_name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def grouped(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield each flag together with the words that follow it."""
    starts = [at for at, word in enumerate(words) if not at or FLAG.match(word)]
    return (words[start:end] for start, end in zip(starts, [*starts[1:], len(words)], strict=False))


def takes_path(name: str) -> bool:
    return bool(_PATH_NAME.search(name))


def _from_json(text: str) -> Any:
    try:
        return json.loads(text) if text.isdecimal() or text.startswith("{") else text
    except (ValueError, RecursionError):
        return text


def _mapped(name: str, value: Any, to: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(key, item, to) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(name, item, to) for item in value]
    if not isinstance(value, str) or value in ("", "auto", "vllm"):
        return value
    if isinstance(content := _from_json(value), dict):
        return value if (moved := _mapped(name, content, to)) == content else json.dumps(moved)
    label, equals, path = value.partition("=") if "lora" in name and "=" in value else ("", "", value)
    return label + equals + to(path) if takes_path(name) else value
