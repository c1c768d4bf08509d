"""Detect changes to a set of files, by comparing their stamps.

Stamps are polled, rather than reported by the kernel, because a verdict depends on the answer. An event can be
late, and none arrives for a link's target or from another machine on a network file system.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

_CLOCK_TICK = 20 * 10**6
"""How far the file system's clock may lag behind `time.time_ns`."""
_EDITOR_FILE = re.compile(r"(^|/)([.#][^/]*|[^/]*~)$")

Listing = Callable[[], Iterable[str]]
_State = tuple[int, ...] | None
_UNKNOWN: _State = ()
"""The state of a file that changed before it was first seen. It equals no real state."""


@dataclass(frozen=True)
class Change:
    path: str
    edited: bool
    """Whether the file existed both before and after, as opposed to being added or removed."""


def _state(path: str) -> _State:
    """Return values that every edit alters. The last one is the time of the latest change.

    The ctime of a file with hard links is not used, since installing the same file elsewhere updates it.
    """
    try:
        found = os.stat(path)  # noqa: PTH116 (a Path for each file doubles the time)
    except (OSError, ValueError):
        return None
    modified = found.st_mtime_ns
    return found.st_ino, found.st_size, modified, found.st_ctime_ns if found.st_nlink == 1 else modified


class Files:
    """A growing set of files, and the state in which each was last used."""

    def __init__(self, ignored: Callable[[str], bool]) -> None:
        self._ignored = ignored
        self._listings: dict[Hashable, Listing] = {}
        self._used: dict[str, _State] = {}

    def add(self, paths: Iterable[object], since: int) -> None:
        """Watch more files, which need not exist. One that changed after the time `since` counts as changed."""
        self._remember(map(str, paths), since)

    def add_listing(self, key: Hashable, listing: Listing, since: int) -> None:
        """Watch whichever files `listing` returns, now and later. Only the first listing with this `key` is kept."""
        if key not in self._listings:
            self._listings[key] = listing
            self._remember(self._unseen(listing), since)

    def changes(self, *, accept: bool = False) -> list[Change]:
        """Return the changes since the files were last used. With `accept`, their present state counts as used."""
        paths = set(self._used).union(*map(self._unseen, self._listings.values()))
        now = {path: _state(path) for path in paths}
        changed = sorted(path for path in paths if now[path] != self._used.get(path) and not self._ignored(path))
        found = [Change(path, edited=None not in (now[path], self._used.get(path))) for path in changed]
        if accept:
            self._used = now
        return found

    def any_changed(self, paths: Iterable[str]) -> bool:
        """Return whether any of these files has changed. Files that are not in this set are passed over."""
        known = (path for path in paths if path in self._used)
        return any(_state(path) != self._used[path] and not self._ignored(path) for path in known)

    def ending_with(self, end: str) -> list[str]:
        return [path for path in self._used if path.endswith(end)]

    def _unseen(self, listing: Listing) -> list[str]:
        return [path for path in listing() if path not in self._used and not _EDITOR_FILE.search(path)]

    def _remember(self, paths: Iterable[str], since: int) -> None:
        for path in paths:
            if path not in self._used:
                state = _state(path)
                self._used[path] = _UNKNOWN if state and state[-1] >= since - _CLOCK_TICK else state
