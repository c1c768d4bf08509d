"""Write crash dumps, so that the driver can diagnose a segfault or a hang in native code.

The files are in a folder that lasts as long as the session:

    PID.json      what the process is doing, as a `Crash` without a cause
    PID.stack     faulthandler's dump, written on a fatal signal or when the driver asks
    PID.answered  a marker that the process has written a full report of where it hangs
"""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from difftest.trace import records
from difftest.trace.capture import Crash

LOG_VARIABLE = "DIFFTEST_LOG"
ASK = signal.SIGUSR1
"""The signal that the driver sends on a timeout."""


def folder_for(log: str | Path) -> Path:
    return Path(f"{log}.last-words")


class CrashDump:
    """The dump files of this process. `answer(frame)` is called when the driver sends `ASK`."""

    def __init__(self, answer: Callable[[FrameType | None], None]) -> None:
        self._stem = folder_for(os.environ[LOG_VARIABLE]) / str(os.getpid())
        self._stem.parent.mkdir(exist_ok=True)
        self._answer, self._length = answer, 0
        stack = os.open(self._stem.with_suffix(".stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        faulthandler.enable(stack)
        faulthandler.unregister(ASK)
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread:
            signal.signal(ASK, self._asked)
        faulthandler.register(ASK, stack, chain=in_main_thread)
        # This file comes last, since it tells the driver that the signal is safe to send.
        self._doing = os.open(self._stem.with_suffix(".json"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)

    def note(self, doing: Crash) -> None:
        """Overwrite the previous note in a single write, so that a kill cannot leave it half written."""
        text = records.dumps(doing).encode().ljust(self._length)
        self._length = os.pwrite(self._doing, text, 0)

    def _asked(self, number: int, frame: FrameType | None) -> None:
        self._answer(frame)
        self._stem.with_suffix(".answered").touch()
