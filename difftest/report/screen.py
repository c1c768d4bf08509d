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

# CI runners take commands from a job's output: "::error::" after any indentation, and "##[error]", "##vso[" or
# "##teamcity[" anywhere in a line.
_CI_COMMAND = re.compile(r"^([^\S\n]*):(?=:)|(?<=#)#(?=[a-z]{0,8}\[)", re.MULTILINE)


def escaped(text: str, *, keep: str = "") -> str:
    """Escape each character that a terminal or a CI runner would interpret, except those in `keep`."""
    text = _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
    return _CI_COMMAND.sub(lambda found: f"{found[1] or ''}\\x{ord(found[0][-1]):02x}", text)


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
