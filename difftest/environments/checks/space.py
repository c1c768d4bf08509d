"""Check the space in shared memory and on the disk for temporary files."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from difftest.environments.checks.result import Check, Status

SHARED_MEMORY = Path("/dev/shm")
_MEBIBYTE, _GIGABYTE = 2**20, 10**9
_FOR_RANKS = 256 * _MEBIBYTE
"""vLLM refuses to start several ranks without room for a queue of 240 MiB. NCCL keeps its buffers there too."""
_MORE_SHARED_MEMORY = "Start the container with --ipc=host or --shm-size=16g; in Kubernetes, mount a Memory emptyDir."


def shared_memory(*, needed_by_ranks: bool) -> Check:
    if sys.platform != "linux":
        return Check("shared memory", "ok", "It is not checked on this system.")
    if not os.access(SHARED_MEMORY, os.W_OK):
        return Check("shared memory", "failed", f"{SHARED_MEMORY} is missing or read-only.", _MORE_SHARED_MEMORY)
    usage = shutil.disk_usage(SHARED_MEMORY)
    if not usage.total:  # a tmpfs without a limit reports no size
        return Check("shared memory", "ok", f"{SHARED_MEMORY} has no limit.")
    detail = f"{SHARED_MEMORY} has {usage.free // _MEBIBYTE} MiB free."
    if usage.free >= _FOR_RANKS:
        return Check("shared memory", "ok", detail)
    status: Status = "failed" if needed_by_ranks else "warning"
    detail += f" An engine with several ranks needs {_FOR_RANKS // _MEBIBYTE} MiB."
    return Check("shared memory", status, detail, _MORE_SHARED_MEMORY)


def disk() -> Check:
    """Check that a tiny case fits. A run works out what its own case needs."""
    fix = "Free some space, or set TMPDIR to a folder on a larger disk."
    try:
        usage = shutil.disk_usage(folder := tempfile.gettempdir())
    except OSError:
        return Check("disk", "failed", "No folder for temporary files can be written to.", fix)
    detail = f"{folder} has {usage.free / _GIGABYTE:.1f} GB free for captures."
    if usage.free >= 10 * _GIGABYTE or not usage.total:
        return Check("disk", "ok", detail)
    status: Status = "failed" if usage.free < 100 * _MEBIBYTE else "warning"
    return Check("disk", status, f"{detail} A real model can need several GB.", fix)
