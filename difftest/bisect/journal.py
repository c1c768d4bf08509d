"""Show each probe as it ends, and keep it, so that an interrupted search need not make it again."""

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

    def recall(self, key: Any, kind: Any) -> Any:
        """None if there is no such probe, or its file is damaged."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            return records.build(kind, json.loads(self._path(key).read_bytes()))
        return None

    def keep(self, key: Any, value: Any) -> None:
        with records.atomically(self._path(key)) as partial:
            partial.write_text(
                json.dumps(self._redact(json.loads(json.dumps(value, default=records.plain)))), encoding="ascii"
            )

    def tell(self, asked: str, result: str, *, resumed: bool = False) -> None:
        self.probes.append(Probe(asked=asked, result=result, resumed=resumed))
        self._show(self.probes[-1])

    def discard(self) -> None:
        """A finished search leaves nothing to resume: by the next one, the engine's code may have changed."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, key: Any) -> Path:
        text = json.dumps([__version__, key], default=records.plain, sort_keys=True)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"


def circumstances(case: Case, dtype: str | None, setup: Setup, checkpoint: Path) -> Any:
    """Part of every key: a probe counts again only if none of this has changed."""
    named = case.model_copy(update={"engines": (setup,)}).files
    named += [checkpoint] if isinstance(case.model, str) else []
    files = [file for path in named for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    # The first layers of a checkpoint are copied anew for each search, so their times say nothing.
    stamps = [_stamp(path, timed=case.layers is None or path.parent != checkpoint) for path in files]
    return [case.model_dump(mode="json", exclude={"engines", "tags", "expect"}), dtype, setup, stamps]


def _stamp(path: Path, *, timed: bool) -> list[Any]:
    with suppress(OSError):
        status = path.stat()
        return [path.name, status.st_size, status.st_mtime_ns if timed else None]
    return [path.name]
