"""Stream a JSON object one member at a time, and its list members one item at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

_BLOCK = 1 << 18
_DECODER = json.JSONDecoder()
_TOKEN = re.compile(r"\S")
_AFTER_A_VALUE = re.compile(r"\s*[,:\]}]")


def pieces(content: Mapping[str, Any], default: Callable[[Any], Any]) -> Iterator[str]:
    """Yield strings whose concatenation equals the output of `json.dumps`."""
    encode = json.JSONEncoder(default=default).encode
    yield "{"
    for index, (name, value) in enumerate(content.items()):
        yield f"{', ' if index else ''}{encode(name)}: "
        if isinstance(value, list):
            yield "["
            yield from ((", " if number else "") + encode(item) for number, item in enumerate(value))
            yield "]"
        else:
            yield encode(value)
    yield "}"


def members(file: TextIO) -> Iterator[tuple[str, Any]]:
    """Yield each member's name and value. Raise ValueError unless the file is one complete object.

    A list is yielded as an iterator, which is valid until the next member is requested.
    """
    text = _Text(file)
    for _ in text.entries("{", "}"):
        name = text.value()
        text.take(":")
        if text.peek() == "[":
            items = (text.value() for _ in text.entries("[", "]"))
            yield name, items
            for _ in items:
                pass
        else:
            yield name, text.value()
    if text.peek():
        raise ValueError("there is text after the JSON object")


class _Text:
    """A buffered reader of JSON tokens and values."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        """Return the next character that is not whitespace, or "" at the end of the file."""
        while not (token := _TOKEN.search(self._text, self._at)):
            if not self._read_on():
                return ""
        self._at = token.start()
        return token[0]

    def take(self, allowed: str) -> str:
        """Consume and return the next character, which must be one of `allowed`."""
        token = self.peek()
        if not token or token not in allowed:
            raise ValueError(f"expected {' or '.join(allowed)}, found {token or 'the end of the file'}")
        self._at += 1
        return token

    def entries(self, opening: str, closing: str) -> Iterator[None]:
        """Yield before each entry of an object or list. The caller must then read the entry."""
        self.take(opening)
        more = self.peek() != closing or self.take(closing) != closing
        while more:
            yield
            more = self.take("," + closing) == ","

    def value(self) -> Any:
        while True:
            self.peek()
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                # A number cut off by the end of the buffer still parses, so a delimiter must follow the value.
                if _AFTER_A_VALUE.match(self._text, end):
                    self._at = end
                    return value
                problem = "a value is followed by no comma or bracket"
            except json.JSONDecodeError as error:
                problem = error.msg
            if not self._read_on():
                raise ValueError(problem)

    def _read_on(self) -> bool:
        """Extend the buffer, and return False at the end of the file."""
        rest = self._text[self._at :]
        block = self._file.read(max(_BLOCK, 4 * len(rest)))
        self._text, self._at = rest + block, 0
        return bool(block)
