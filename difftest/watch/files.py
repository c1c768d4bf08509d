"""Detect changes to a set of files, by comparing their stamps.

Stamps are polled, rather than reported by the kernel, because a verdict depends on the answer. An event can be
late, and none arrives for a link's target or from another machine on a network file system.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from difftest.runner.store.fingerprint import stamp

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
    found = stamp(path)
    return found and (found.inode, found.size, found.modified, found.changed if found.links == 1 else found.modified)


class Files:
    """A growing set of files, and the state in which each was last used."""

    def __init__(self, ignored: Callable[[str], bool]) -> None:
        self._ignored = ignored
        self._listings: dict[Hashable, Listing] = {}
        self._named: set[str] = set()
        self._used: dict[str, _State] = {}

    def add(self, paths: Iterable[object], since: int) -> None:
        """Watch more files, which need not exist. One that changed after the time `since` counts as changed."""
        new = set(map(str, paths)) - self._named
        self._named |= new
        self._remember(new, since)

    def add_listing(self, key: Hashable, listing: Listing, since: int) -> None:
        """Watch whichever files `listing` returns, now and later. Only the first listing with this `key` is kept."""
        if key not in self._listings:
            self._listings[key] = lambda: (path for path in listing() if not _EDITOR_FILE.search(path))
            self._remember(self._listings[key](), since)

    def changes(self, *, accept: bool = False) -> list[Change]:
        """Return the changes since the files were last used. With `accept`, their present state counts as used."""
        paths = self._named.union(self._used, *(listing() for listing in self._listings.values()))
        now = {path: _state(path) for path in paths if not self._ignored(path)}
        changed = sorted(path for path, state in now.items() if state != self._used.get(path))
        found = [Change(path, edited=None not in (now[path], self._used.get(path))) for path in changed]
        if accept:
            self._used = now
        return found

    def _remember(self, paths: Iterable[str], since: int) -> None:
        for path in paths:
            if path not in self._used:
                state = _state(path)
                self._used[path] = _UNKNOWN if state and state[-1] >= since - _CLOCK_TICK else state
