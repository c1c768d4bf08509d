"""The store on disk: one compressed file a trace, named for its key, and the least recently used go first."""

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
from difftest.runner.store.key import Key, of_reads
from difftest.trace import records

FOLDER_VARIABLE, SIZE_VARIABLE = "DIFFTEST_STORE_DIR", "DIFFTEST_STORE_GB"
_DEFAULT_GB = 2.0
_WHOLE = re.compile(r"[0-9a-f]{64}\.json\.gz")
_PARTIAL = re.compile(rf"\.{_WHOLE.pattern}\.\d+\.partial")
_ABANDONED_SECONDS = 3600


@dataclass(kw_only=True)
class Entry:
    """All that it takes to judge one engine on one case again."""

    evidence: Evidence
    checked: int
    gaps: list[Gap]
    """Like `checked`, of the `checkpoint` stage."""
    captured: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def lack(self) -> str | None:
        """A part that failed without failing the run. That may have been the machine's doing."""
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
    """Any number of runs may share it: a file is written whole or not at all, and one that fails to open is a miss."""

    def __init__(self) -> None:
        chosen = os.environ.get(FOLDER_VARIABLE)
        self.folder = Path(chosen).expanduser().absolute() if chosen else cache_dir() / "traces"
        asked = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", asked):
            raise BadUsage(f'{SIZE_VARIABLE} is "{asked}". Give a number of gigabytes, such as 2 or 0.5.')
        self.cap = int(float(asked) * 1e9)

    def get(self, key: Key) -> Entry | None:
        if key.covered.blind:
            return None
        path = self._path(key)
        try:
            file = records.loads(gzip.decompress(path.read_bytes()).decode(), _File, path)
        except (OSError, EOFError, zlib.error, ValueError, CouldNotTest):
            return None
        if file.key != key.digest or of_reads(file.reads).digest != file.reads_digest:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return file.entry

    def put(self, key: Key, entry: Entry, reads: Iterable[str] = ()) -> str | None:
        """Returns why it was not stored, if so."""
        paths = sorted(reads)
        read = of_reads(paths)
        if reason := key.covered.blind or entry.lack():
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
        return [found.st_size for _, found in self._files(_WHOLE)]

    def clear(self) -> None:
        """Only its own files, since the user chose the folder."""
        try:
            for path, _ in (*self._files(_WHOLE), *self._files(_PARTIAL)):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise CouldNotTest(f"{error.filename} cannot be removed: {error.strerror}.") from None

    def _path(self, key: Key) -> Path:
        return self.folder / f"{key.digest}.json.gz"

    def _shrink_to(self, size: int) -> None:
        for path, found in self._files(_PARTIAL):
            if found.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        for path, found in sorted(self._files(_WHOLE), key=lambda file: -file[1].st_mtime_ns):
            size -= found.st_size
            if size < 0:
                path.unlink(missing_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):  # another run may have removed it
                if pattern.fullmatch(path.name):
                    yield path, path.lstat()
