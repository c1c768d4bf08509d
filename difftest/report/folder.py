"""The folder that a run writes to."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from difftest.errors import BadUsage, CouldNotTest
from difftest.trace.records import atomically

DEFAULT_PARENT = "reports"


def timestamp() -> str:
    return datetime.now().strftime("%Y-%m-%dT%H-%M-%S")


@contextmanager
def locked_folder(out: Path | None, base: Path) -> Iterator[Path]:
    """Create the folder as `make_folder` does, and lock it against other runs until the context or process ends."""
    folder = make_folder(out, base)
    with ExitStack() as held:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Closing is not enough once the caller has forked: the child's copy would keep the lock.
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        except BlockingIOError:
            raise BadUsage(
                f"Another run of difftest is writing to {folder}. Wait for it, or name another folder for the report."
            ) from None
        except OSError:
            pass  # some network file systems cannot lock a folder, which is no reason to refuse a run
        yield folder


def make_folder(out: Path | None, base: Path) -> Path:
    """Create and return `out`, relative to `base`. With no `out`, create a new timestamped folder for this run."""
    folder = base / (out or DEFAULT_PARENT)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return folder if out else _claim(folder, timestamp())
    except (FileExistsError, NotADirectoryError):
        raise BadUsage(f"{folder}: a file is in the way. Name another folder for the report.") from None
    except OSError as error:
        raise CouldNotTest(f"{folder}: {error.strerror}. Name another folder for the report.") from None


def _claim(parent: Path, name: str) -> Path:
    folder, numbers = parent / name, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = parent / f"{name}-{next(numbers)}"


def write_text(path: Path, text: str) -> Path:
    try:
        with atomically(path) as partial:
            partial.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CouldNotTest(f"{path}: cannot be written: {error.strerror}.") from None
    return path
