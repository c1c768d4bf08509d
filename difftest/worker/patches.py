"""Call a patch file's `before_start`, with which it can change the parts of an engine that are not its model."""

from __future__ import annotations

import re
import runpy
from pathlib import Path

from difftest.errors import BadUsage, stop_if_exhausted
from difftest.observe import reads

_DEFINED = re.compile(rb"^def before_start\b", re.MULTILINE)


def before_start(patch: str | None) -> None:
    """Call it in the process that starts the engine. Any other patch file is loaded only where the model is."""
    file = Path((patch or "").rpartition(":")[0])
    if not (patch and file.is_file() and _DEFINED.search(file.read_bytes())):
        return
    reads.note_from_now_on()
    try:
        runpy.run_path(str(file), run_name="difftest_patch")["before_start"]()
    except Exception as error:
        stop_if_exhausted(error)
        raise BadUsage(f"before_start() of the patch {file} failed: {type(error).__name__}: {error}") from error
