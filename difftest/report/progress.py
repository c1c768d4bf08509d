"""Show a run's progress: as one live line on a terminal, and as plain lines elsewhere."""

from typing import TextIO

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from difftest.report.screen import Screen, escaped


class Progress:
    def __init__(self, stream: TextIO) -> None:
        self._screen = Screen(stream)
        self._animated = stream.isatty() and self._screen.console.is_interactive
        self._spinner = Spinner("dots" if self._screen.unicode else "line")
        self._live: Live | None = None
        self._last = ""

    def update(self, line: str) -> None:
        if self._animated:
            self._animate(line)
        elif line != self._last:
            self._screen.say(escaped(line))
        self._last = line

    def clear(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _animate(self, line: str) -> None:
        text = Text(self._screen.encodable(escaped(line)))
        text.truncate(max(self._screen.console.width - 3, 10), overflow="crop")
        self._spinner.update(text=text)
        if self._live is None:
            console = self._screen.console
            self._live = Live(
                self._spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start(refresh=True)
