"""Write to a terminal or a pipe, without letting the text act as markup or control sequences."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text

# Control characters, line separators, direction overrides, surrogates, and two more characters that XML forbids.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(text: str, *, keep: str = "") -> str:
    """Escape each character that a terminal would interpret, except those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise, because Rich's default is to exit with 1, which means "diverged"."""
        raise BrokenPipeError


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self.console = _Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)

    @property
    def unicode(self) -> bool:
        return self.console.encoding.startswith("utf")

    def encodable(self, text: str) -> str:
        return text.encode(self.console.encoding, "backslashreplace").decode(self.console.encoding)

    def say(self, text: str, end: str = "\n") -> None:
        self.show([Text(escaped(text, keep="\n"))], end)

    def show(self, lines: Iterable[Text], end: str = "\n") -> None:
        try:
            for line in lines:
                plain = self.encodable(line.plain)
                self.console.print(line if plain == line.plain else Text(plain), end=end)
        except OSError:
            self._discard_output()

    def _discard_output(self) -> None:
        """Discard further output once the pipe is closed, as by `| head`, so the run can still write its report."""
        with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.console.file.fileno())
