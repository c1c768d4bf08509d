"""Read a text file in whichever Unicode encoding an editor saved it."""

import json
import os
from pathlib import Path

from difftest.errors import BadUsage


def shown(path: Path) -> str:
    """Return `path` for display: relative to the working directory if it is inside it."""
    try:
        return str(path.relative_to(Path.cwd()))
    except ValueError:
        return str(path)


def is_file(path: Path) -> bool:
    """Return whether `path` is a file. Unlike `Path.is_file`, this does not raise on a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def read_text(path: Path, max_mib: int) -> str:
    """Return the file's text, without a byte-order mark and with line endings normalised."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise BadUsage(f"{shown(path)}: cannot be read: {error.strerror}.") from None
    if len(raw) > max_mib * 2**20:
        raise BadUsage(f"{shown(path)}: larger than the limit of {max_mib} MiB.")
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadUsage(f"{shown(path)}:{line}: not valid Unicode text. Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
