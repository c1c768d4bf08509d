"""The store on disk: one compressed file per trace, named after its key, with least-recently-used eviction."""

from __future__ import annotations

import contextlib
import gzip
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from difftest.environments import cache_dir
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Gap
from difftest.judge import Evidence
from difftest.runner.store.key import Key, fingerprint_reads
from difftest.trace import records

FOLDER_VARIABLE, SIZE_VARIABLE = "DIFFTEST_STORE_DIR", "DIFFTEST_STORE_GB"
_DEFAULT_GB = 2.0
_COMPLETE = re.compile(r"[0-9a-f]{64}\.json\.gz")
_PARTIAL = re.compile(rf"\.{_COMPLETE.pattern}\.\d+\.partial")
_ABANDONED_SECONDS = 3600


@dataclass(kw_only=True)
class Entry:
    """Everything needed to judge one engine on one case again."""

    evidence: Evidence
    checked: int
    gaps: list[Gap]
    """The gaps of the `checkpoint` stage. `checked` is that stage's coverage."""
    captured: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def missing_part(self) -> str | None:
        """Describe a step that failed without failing the run, if any. The machine may have caused the failure."""
        evidence = self.evidence
        if not (evidence.plan.reference or evidence.plan.peer):
            return "transformers did not run the model"
        if len(evidence.usual_inventories) < len(evidence.inventories):
            return "the engine did not start under its default loader"
        return None


@dataclass(kw_only=True)
class _File:
    key: str
    entry: Entry
    reads: list[str]
    reads_digest: str


class Store:
    """The trace store. Concurrent runs may share it: writes are atomic, and an unreadable file is a miss."""

    def __init__(self) -> None:
        chosen = os.environ.get(FOLDER_VARIABLE)
        self.folder = Path(chosen).expanduser().absolute() if chosen else cache_dir() / "traces"
        asked = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", asked):
            raise BadUsage(f'{SIZE_VARIABLE} is "{asked}". Give a number of gigabytes, such as 2 or 0.5.')
        self.cap = int(float(asked) * 1e9)

    def get(self, key: Key) -> Entry | None:
        """Return the stored entry, unless it is missing or a file that its run opened has changed."""
        if key.covered.incomplete:
            return None
        path = self._path(key)
        try:
            file = records.loads(gzip.decompress(path.read_bytes()).decode(), _File, path)
        except (OSError, EOFError, zlib.error, ValueError, CouldNotTest):
            return None
        if file.key != key.digest or fingerprint_reads(file.reads).digest != file.reads_digest:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return file.entry

    def put(self, key: Key, entry: Entry, reads: Iterable[str] = ()) -> str | None:
        """Store the entry, with `reads`, the files that its run opened. Return None, or why it was not stored."""
        paths = sorted(reads)
        read = fingerprint_reads(paths)
        if reason := key.covered.incomplete or entry.missing_part():
            return reason
        if changed := read.changed_since(key.made) or key.covered.changed():
            return f"{changed} changed during the run"
        text = records.dumps(_File(key=key.digest, entry=entry, reads=paths, reads_digest=read.digest))
        packed = gzip.compress(text.encode(), compresslevel=1)
        try:
            self._shrink_to(self.cap - (len(packed) if len(packed) <= self.cap else 0))
            if len(packed) > self.cap:
                return f"it is larger than {SIZE_VARIABLE} allows"
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a trace holds the case's prompts
            with records.atomically(self._path(key)) as partial:
                partial.write_bytes(packed)
        except OSError as error:
            return f"{self.folder} cannot be written: {error.strerror}"
        return None

    def sizes(self) -> list[int]:
        return [found.st_size for _, found in self._files(_COMPLETE)]

    def clear(self) -> None:
        """Delete the traces only. The user may have chosen a folder that holds other files."""
        try:
            for path, _ in (*self._files(_COMPLETE), *self._files(_PARTIAL)):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise CouldNotTest(f"{error.filename} cannot be removed: {error.strerror}.") from None

    def _path(self, key: Key) -> Path:
        return self.folder / f"{key.digest}.json.gz"

    def _shrink_to(self, size: int) -> None:
        for path, found in self._files(_PARTIAL):
            if found.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        for path, found in sorted(self._files(_COMPLETE), key=lambda file: -file[1].st_mtime_ns):
            size -= found.st_size
            if size < 0:
                path.unlink(missing_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):  # another run may have removed it
                if pattern.fullmatch(path.name):
                    yield path, path.lstat()
