"""Find the engine, the variables, the model and the options in a launch line."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.case import discovery, locations
from difftest.case.command import overridden
from difftest.case.command.model import FLAG, Command, grouped, option_name, takes_path
from difftest.case.command.words import Word, statements
from difftest.case.document import read_document
from difftest.case.place import Place
from difftest.case.text_file import is_file
from difftest.case.wording import describe, quote

_MASK = "[redacted]"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PREFIX = re.compile(r"(export|env|exec|nohup|time|(uv|poetry|pixi) run) ")
_PROGRAM = re.compile(
    r"(?P<script>vllm|sglang) serve "
    r"|python[\d.]*( -[uBs])* -m (?P<module>vllm(?=\.entrypoints\.\S*api_server\S* )|sglang(?=\.launch_server ))\S* "
    r"|python[\d.]*( -[uBs])* -m (?P<main>vllm|sglang)(\.entrypoints)?\.cli\.main serve "
)
_EXAMPLE = 'such as "vllm serve MODEL ..." or "python -m sglang.launch_server --model-path MODEL ..."'
_MODEL = ("model", "model_path")


@dataclass
class Line:
    """A launch line. Reading it raises `BadUsage` if it is not one."""

    engine: str = ""
    env: dict[str, str] = field(default_factory=dict)
    python: Path | None = None
    """The interpreter, if the line names its program by a path that exists."""
    command: Command = field(default_factory=Command)
    shown: str = ""
    """The line as it was typed, on one line and without its API keys."""


def read_line(value: Any, place: Place) -> Line:
    """Read a line given as text, or as a list of words as in a container's specification."""
    if isinstance(value, list) and not any(isinstance(word, dict | list) for word in value):
        value = shlex.join(map(str, value))
    if not isinstance(value, str):
        raise place.invalid(f"expected a launch line, {_EXAMPLE}, found {describe(value)}. Write it under |.")
    reader, variables, typed = _Reader(place), dict(os.environ), []
    for words in statements(value, variables, place):
        typed.append(words)
        reader.statement(words)
        variables |= reader.assigned
    if not reader.line.engine:
        raise place.invalid(f"expected a launch line, {_EXAMPLE}.")
    reader.line.shown = "; ".join(" ".join(word.typed for word in words) for words in typed)
    return reader.line


class _Reader:
    def __init__(self, place: Place) -> None:
        self.line = Line()
        self.assigned: dict[str, str] = {}
        self._place = place
        self._overridden: dict[str, str] = {}
        self._keys: list[str] = []

    def statement(self, words: list[Word]) -> None:
        if self.line.engine:
            raise self._place.invalid("there is a second command after the launch line. Give only the launch line.")
        # A variable that is only assigned, such as MODEL=..., is the shell's own and does not reach the engine.
        exported = not all(_ASSIGNMENT.match(word.typed) for word in words)
        while words:
            if _ASSIGNMENT.match(words[0].typed):
                self._assign(words[0], exported)
                words = words[1:]
            elif prefix := _PREFIX.match(_start(words)):
                words = words[prefix[0].count(" ") :]
            else:
                self._launch(self._without_output(words))
                return

    def _assign(self, word: Word, exported: bool) -> None:
        name, _, value = word.text.partition("=")
        if reason := overridden.variable(name):
            self._overridden |= {name: reason} if exported else {}
            if reason == overridden.OWN_KEY:
                self._hide(word, f"{name}=", value)
        elif re.search("API_?KEY$", name) and not exported:
            self._hide(word, f"{name}=", value)
        elif self._used(word) and (exported or name in os.environ):
            self.line.env[name] = os.path.expanduser(value)  # noqa: PTH111 (Path's raises on ~nobody)
        self.assigned[name] = value

    def _without_output(self, words: list[Word]) -> list[Word]:
        """Drop the end of a line that only sends its output somewhere, or runs it in the background."""
        at = next((at for at, word in enumerate(words) if word.operator), len(words))
        shape = "".join(f"{w.text} " if w.operator or w.text == "tee" else "WORD " for w in words[at:])
        shape = shape.replace("< WORD ", "", any(word.text == os.devnull for word in words[at:]))
        if not re.fullmatch(r"(&?>>? WORD |>&\d )*(\|&? tee (WORD )*)?(& )?", shape):
            problem = f"{quote(words[at].text)} needs a shell, and difftest runs none."
            raise self._place.invalid(f"{problem} Give only the launch line, and quote any value that has it.")
        self._overridden |= {"the redirection": overridden.LOGGED} if shape.strip("& ") else {}
        return words[:at]

    def _launch(self, words: list[Word]) -> None:
        if (program := _PROGRAM.match(_start(words))) is None:
            name = Path(words[0].text).name if words else ""
            advice = f"Give the engine's own launch line, {_EXAMPLE}."
            if name in ("docker", "podman"):
                advice += " A container's arguments after the image's name go after \"vllm serve\"."
            raise self._place.invalid(f"difftest cannot run {describe(name)}. {advice}")
        self.line.engine = program["script"] or program["module"] or program["main"]
        if "/" in words[0].text:
            python = self._place.path(words[0].text)
            python = python.with_name("python") if program["script"] else python
            self.line.python = python if is_file(python) else None
            self._overridden |= {} if self.line.python else {words[0].text: "this machine has no such interpreter"}
        self._options(words[program[0].count(" ") :])

    def _options(self, words: list[Word]) -> None:
        model, config, kept, rest = None, dict[str, Any](), list[str](), iter(words)
        for texts in grouped([word.text for word in words]):
            flag, *values = group = [next(rest) for _ in texts]
            name = option_name(flag.text)
            start, equals, inline = flag.text.partition("=")
            if not FLAG.match(flag.text):
                model, kept = self._used(flag).text, [self._used(word).text for word in values]
            elif len(name) > 4 and any(key.startswith(name) for key in ("api_key", "admin_api_key")):  # or abbreviated
                self._overridden["admin_api_key" if name.startswith("admin") else "api_key"] = overridden.OWN_KEY
                for word in [flag] if equals else values:
                    self._hide(word, start + equals if equals else "", inline if equals else word.text)
            elif name in ("host", "port") and len(values) + len(equals) == 1:
                self._overridden[name] = overridden.LOOPBACK
            elif name in ("h", "help", "dry_run"):
                raise self._place.invalid(f"with {start}, the line starts no server. Remove it.")
            elif name in (*_MODEL, "config", "model_type") and len(values) + len(equals) == 1:
                value = inline if self._used(group[-1]) is flag else values[0].text
                model = value if name in _MODEL else model
                config = self._config(value) if name == "config" else config
            else:
                kept += [self._used(word).text for word in group]
        named = [config.pop(key) for key in [*config] if option_name(key) in _MODEL]
        model = model or self._misplaced_model(kept) or next(map(str, named), None)
        command = Command(
            model=model and locations.checkpoint(model, self._place),
            words=tuple(kept),
            config=config,
            overridden=self._overridden,
            api_keys=tuple(self._keys),
        )
        self.line.command = command.map_paths(self._absolute)

    def _config(self, file: str) -> dict[str, Any]:
        content, place = read_document(locations.existing_file(file, self._place))
        if not isinstance(content or {}, dict):
            raise place.invalid(f"expected a mapping of options to values, found {describe(content)}.")
        config = dict(content or {})
        for key in [key for key in config if overridden.option(option_name(key)) == overridden.OWN_KEY]:
            value, self._overridden[option_name(key)] = config.pop(key), overridden.OWN_KEY
            self._keys += map(str, value if isinstance(value, list) else [value])
        return config

    def _misplaced_model(self, words: list[str]) -> str | None:
        """Take a model that follows the options out of `words`. Only vLLM's parser accepts one there."""
        end = 0
        for flag, *values in grouped(tuple(words)) if self.line.engine == "vllm" else ():
            end, name = end + 1 + len(values), option_name(flag)
            free = len(values) + ("=" in flag) > 1 or not (takes_path(name) or name.endswith(("name", "dir", "config")))
            if values and free and "lora" not in name and self._is_model(values[-1]):
                return words.pop(end - 1)
        return None

    def _is_model(self, text: str) -> bool:
        return "/" in text and (locations.is_hub_id(text) or discovery.is_checkpoint(self._place.path(text)))

    def _absolute(self, text: str) -> str:
        path = self._place.path(text)
        return str(path) if text.startswith(("./", "../", "~")) or os.path.lexists(path) else text

    def _hide(self, word: Word, start: str, key: str) -> None:
        self._keys.append(key)
        word.typed = word.typed if re.fullmatch(rf'{re.escape(start)}"?\$\{{?\w+\}}?"?', word.typed) else start + _MASK

    def _used(self, word: Word) -> Word:
        if word.unset:
            raise self._place.invalid(f"the variable {word.unset} is not set. Export it, or write out its value.")
        return word


def _start(words: Sequence[Word]) -> str:
    """Return the first words as one text, to match a program's name. The first one loses its folder."""
    texts = [Path(word.text).name if not at else word.text for at, word in enumerate(words[:8])]
    return "".join(text.replace(" ", "_") + " " for text in texts)
