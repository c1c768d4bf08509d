"""The folder that a run writes to."""

import itertools
from datetime import datetime
from pathlib import Path

from difftest.errors import BadUsage, CouldNotTest
from difftest.trace.records import atomically

DEFAULT_PARENT = "reports"


def timestamp() -> str:
    return datetime.now().strftime("%Y-%m-%dT%H-%M-%S")


def make_folder(out: Path | None, base: Path) -> Path:
    """``out`` itself, or else a new folder under ``base`` that no other run shares."""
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
        try:
            folder.mkdir()
        except FileExistsError:
            folder = parent / f"{name}-{next(numbers)}"
        else:
            return folder


def write_text(path: Path, text: str) -> Path:
    try:
        with atomically(path) as partial:
            partial.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CouldNotTest(f"{path}: cannot be written: {error.strerror}.") from None
    return path
