"""Find a fault of the machine behind a crash that no process could report, such as one before the hooks are in."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from difftest.environments.checks import space
from difftest.observe import machine_faults
from difftest.runner.process.post_mortem import last_exception
from difftest.trace.capture import Capture, Crash

_LOGGED_ERROR = re.compile(r"^.*\bERROR\b.*\] ([\w.]*(?:Error|Exception): .*)$", re.MULTILINE)
"""The last line of a traceback that vLLM logs as an error. Its parent then says only that the start failed."""


def machine_fault(crash: Crash, capture: Capture, log: Path) -> Crash | None:
    """Return `crash` as a failure of the machine, or None if nothing shows that it is one."""
    if crash.kind not in ("raised", "killed"):
        return None
    # Writing to a page that a full /dev/shm cannot back raises SIGBUS.
    bus_error = crash.kind == "killed" and re.search("SIGBUS|Bus error", crash.exception)
    if bus_error and space.shared_memory(needed_by_ranks=True).status == "failed":
        return machine_faults.of_the_machine(crash, machine_faults.SHARED_MEMORY)
    if capture.crash() or capture.loaded():
        return None
    logged = [last_exception(log) or ""] if crash.kind == "killed" else []
    with contextlib.suppress(OSError):
        logged += _LOGGED_ERROR.findall(log.read_text(encoding="utf-8", errors="replace"))
    return machine_faults.attributed(crash, "\n".join(logged))
