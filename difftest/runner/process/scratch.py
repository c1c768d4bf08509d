"""A runner's temporary files. The next run removes those that a killed run left behind."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _OWNED = "difftest-", "owned"


class Scratch:
    def __init__(self) -> None:
        _remove_abandoned()
        self.root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._numbers = itertools.count()
        # The OS releases the lock when this process dies. The marker is created only once the lock is held, so a marked
        # folder that is not locked has been abandoned.
        self._lock = os.open(self.root, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.root / _OWNED).touch()

    def new(self) -> Path:
        """Create a folder. Its name is short because engines create sockets in it."""
        folder = self.root / str(next(self._numbers))
        folder.mkdir()
        return folder

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """Yield a new folder, and delete it on exit."""
        folder = self.new()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        os.close(self._lock)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if (folder / _OWNED).stat().st_uid == os.getuid():
                descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
                opened.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
