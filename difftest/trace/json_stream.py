"""A JSON object, written and read a member at a time, and a member that is a list an item at a time."""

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
    """Joined, they are what `json.dumps` gives."""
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
    """A list comes as an iterator, which lasts until the next member. Raises ValueError unless the file is whole."""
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
        raise ValueError("it goes on after its end")


class _Text:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        """Empty at the end of the file."""
        while not (token := _TOKEN.search(self._text, self._at)):
            if not self._read_on():
                return ""
        self._at = token.start()
        return token[0]

    def take(self, allowed: str) -> str:
        token = self.peek()
        if not token or token not in allowed:
            raise ValueError(f"{token or 'its end'} stands in place of {' or '.join(allowed)}")
        self._at += 1
        return token

    def entries(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each, for the caller to read it."""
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
                # The start of a number is a number too.
                if _AFTER_A_VALUE.match(self._text, end):
                    self._at = end
                    return value
                problem = "a value is followed by no comma or bracket"
            except json.JSONDecodeError as error:
                problem = error.msg
            if not self._read_on():
                raise ValueError(problem)

    def _read_on(self) -> bool:
        rest = self._text[self._at :]
        block = self._file.read(max(_BLOCK, 4 * len(rest)))
        self._text, self._at = rest + block, 0
        return bool(block)
