"""Show each probe when it finishes, and save its result so that an interrupted search can resume."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from difftest import __version__
from difftest.bisect.answer import Probe
from difftest.case import Case, Setup
from difftest.trace import records

FOLDER = "bisect-probes"


class Journal:
    def __init__(self, out: Path, redact: Callable[[Any], Any], show: Callable[[Probe], None]) -> None:
        self.probes: list[Probe] = []
        self._folder, self._redact, self._show = out / FOLDER, redact, show

    def load(self, key: Any, kind: Any) -> Any:
        """Return the saved result as type `kind`, or None if there is none or its file is damaged."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            return records.build(kind, json.loads(self._path(key).read_bytes()))
        return None

    def save(self, key: Any, value: Any) -> None:
        content = self._redact(json.loads(json.dumps(value, default=records.plain)))
        with records.atomically(self._path(key)) as partial:
            partial.write_text(json.dumps(content), encoding="ascii")

    def announce(self, asked: str, result: str, *, resumed: bool = False) -> None:
        """Add a probe to the report's list, and show it to the user."""
        self.probes.append(Probe(asked=asked, result=result, resumed=resumed))
        self._show(self.probes[-1])

    def discard(self) -> None:
        """Delete the saved probes once a search has finished, since the engine's code may change before the next."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, key: Any) -> Path:
        text = json.dumps([__version__, key], default=records.plain, sort_keys=True)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"


def base_key(case: Case, dtype: str | None, setup: Setup, checkpoint: Path) -> Any:
    """Return the part of the key that all probes share. A saved probe is reused only if none of it has changed."""
    named = case.model_copy(update={"engines": (setup,)}).files
    named += [checkpoint] if isinstance(case.model, str) else []
    files = [file for path in named for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    # With `layers`, the truncated checkpoint is copied for each search, so its modification times always differ.
    stamps = [_stamp(path, timed=case.layers is None or path.parent != checkpoint) for path in files]
    return [case.model_dump(mode="json", exclude={"engines", "tags", "expect"}), dtype, setup, stamps]


def _stamp(path: Path, *, timed: bool) -> list[Any]:
    with suppress(OSError):
        status = path.stat()
        return [path.name, status.st_size, status.st_mtime_ns if timed else None]
    return [path.name]
