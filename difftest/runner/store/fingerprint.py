"""Digests of values and files.

When in doubt, a digest changes: a false miss costs one run, while a false hit could hide a fault.
"""

from __future__ import annotations

import hashlib
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

READ_UP_TO = 16 << 20
"""The largest file, in bytes, that is hashed in full. Larger ones use a `Stamp` and a sample, for speed."""
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10
_SECOND, _TICK = 10**9, 20 * 10**6
_INSTALLED = struct.Struct("QQqq")
_CACHES = {"__pycache__", ".hypothesis", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".import_linter_cache"}
"""Folders that Python, pytest and linters create beside the code on their first run."""


class Stamp(NamedTuple):
    """The fields of `os.stat` that show whether a file has changed."""

    mode: int
    inode: int
    size: int
    modified: int
    changed: int
    """The ctime. The kernel updates it on every write, and no system call can set it back."""
    links: int


def stamp(path: str) -> Stamp | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (a Path for each of an environment's files doubles the time)
    except (OSError, ValueError):
        return None
    return Stamp(found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_nlink)


def _settled_stamp(path: str) -> Stamp | None:
    """Return the stamp once the file system's clock has ticked, since two writes in one tick give the same stamp."""
    if (found := stamp(path)) is not None:
        tick = _TICK if found.changed % _SECOND else 2 * _SECOND
        if 0 <= (age := time.time_ns() - found.changed) < tick:
            time.sleep((tick - age) / _SECOND)
            return stamp(path)
    return found


def walk(root: str, enter: Callable[[str], bool], seen: set[str] | None = None) -> Iterator[str]:
    """Yield the files under `root` in a fixed order, following links, and entering subfolders that `enter` accepts."""
    seen = {os.path.realpath(root)} if seen is None else seen
    try:
        with os.scandir(root) as listing:
            entries = sorted(listing, key=attrgetter("name"))
        folders = [entry for entry in entries if entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return  # an engine could not list it either
    yield from [entry.path for entry in entries if not entry.is_dir()]
    for folder in folders:
        if folder.name == "__pycache__" or not enter(folder.path):
            continue
        if not folder.is_symlink():
            yield from walk(folder.path, enter, seen)
        elif (target := os.path.realpath(folder.path)) not in seen:
            yield from walk(folder.path, enter, seen | {target})


def _content(path: str, size: int) -> bytes:
    """Return a digest of the file, or of samples of a large one.

    The samples distinguish two mounted images whose files have identical stamps.
    """
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if size <= READ_UP_TO:
            return hashlib.sha256(file.read()).digest()
        starts = (max(0, size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return hashlib.sha256(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)).digest()


def _names(folder: str) -> set[str] | None:
    try:
        return set(os.listdir(folder))  # noqa: PTH208
    except (OSError, ValueError):
        return None


class Fingerprint:
    """A running digest, which also remembers the files that went into it, to detect later changes."""

    def __init__(self) -> None:
        self.incomplete: str | None = None
        """Why the digest misses something that could affect a trace. If set, no trace is stored or reused."""
        self._hash = hashlib.sha256()
        self._watched: dict[str, Stamp | None] = {}
        self._listed: dict[str, set[str]] = {}
        self._parts: list[Fingerprint] = []

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @property
    def files(self) -> list[str]:
        """The files that were added by content, without those of included parts."""
        return [path for path, found in self._watched.items() if not (found and stat.S_ISDIR(found.mode))]

    def add(self, *values: Any) -> None:
        self._hash.update(ascii(values).encode())

    def include(self, *parts: Fingerprint) -> None:
        for part in parts:
            self.add(part.digest)
            self.incomplete = self.incomplete or part.incomplete
        self._parts += parts

    def add_file(self, path: str | Path) -> None:
        """Add a file's content, or its stamp and a sample if it is large. A missing file also affects the digest."""
        path = os.fspath(path)
        found = self._watched[path] = _settled_stamp(path)
        if found is None or not stat.S_ISREG(found.mode):
            self._listed[path] = _names(path) or set()
            self.add(path, found and stat.S_IFMT(found.mode))
            return
        if found.size > READ_UP_TO:
            self.add(found)
        try:
            self._hash.update(b"%s\0%s" % (os.fsencode(path), _content(path, found.size)))
        except OSError:
            self.add(path, found)

    def add_listing(self, folder: str) -> None:
        """Add the names in a folder, but not the files' content."""
        self.add(folder, None if (names := _names(folder)) is None else sorted(names - {"__pycache__"}))

    def add_installed(self, path: str) -> None:
        """Add an installed file by its stamp, without reading it.

        The ctime is ignored if the file has hard links: installers link files between environments, and each new link
        updates it.
        """
        found = _settled_stamp(path)
        numbers = _INSTALLED.pack(*found[1:4], found.changed * (found.links == 1)) if found else b"absent"
        self._hash.update(b"%s\0%s" % (os.fsencode(path), numbers))

    def add_folder(self, folder: str | Path, enter: Callable[[str], bool] = lambda path: True) -> None:
        for path in walk(os.fspath(folder), enter):
            self.add_file(path)

    def changed_since(self, moment: int) -> str | None:
        """Return a path that had changed at or after `moment` by the time it was added."""
        return next((path for path, found in self._watched.items() if found and found.changed >= moment), None)

    def changed(self) -> str | None:
        """Return a path that has changed since it was added.

        A file that was edited during a run and then put back has its old digest, but that is not what ran.
        """
        own = (path for path, found in self._watched.items() if not self._unchanged(path, found))
        return next(own, None) or next(filter(None, (part.changed() for part in self._parts)), None)

    def _unchanged(self, path: str, before: Stamp | None) -> bool:
        """Accept a folder's new times only if its names differ by new caches alone, and it has not changed since."""
        if (now := stamp(path)) == before or not (now and before and path in self._listed):
            return now == before
        names = self._listed[path] ^ (_names(path) or set())
        latest = max((found.changed for name in names if (found := stamp(f"{path}/{name}"))), default=0)
        return now[:2] == before[:2] and names <= _CACHES and now.changed < latest + _TICK
