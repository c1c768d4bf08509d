"""Recognise the failures that come from the machine or the install, and so say nothing against an engine.

CUDA, NCCL and the compilers report them as generic exceptions, so their text is matched. A failure that an engine's own
bug can cause is left out: an illegal memory access, a launch failure, a kernel that does not compile or is missing for
this GPU, or a collective that times out.
"""

from __future__ import annotations

import os
import re
import subprocess
import traceback
from collections.abc import Iterable
from dataclasses import replace

from difftest.trace.capture import Crash

SHARED_MEMORY = "Enlarge /dev/shm: start the container with --ipc=host or --shm-size=16g."
_TOOL = r"(?:\S*/)?(?:nvcc|ninja|ptxas|gcc|g\+\+|c\+\+|cc|clang|clang\+\+|ldconfig)"
_NO_DRIVER = "Repair NVIDIA's driver. A container needs --gpus all, and NVSwitch needs nvidia-fabricmanager."
_NO_PROGRAM = "cannot start the program"
_FIXES = {
    "Update NVIDIA's driver, or use a build for an older CUDA.": (
        r"driver on your system is too old|driver version is insufficient|PTX was compiled with an unsupported"
        r"|forward compatibility was attempted|unsupported display driver"
    ),
    _NO_DRIVER: (
        r"Found no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device is detected"
        r"|Driver/library version mismatch|system not yet initialized|incorrectly set up environment"
        r"|libcuda\.so cannot found|libcuda\.so[.\d]*: cannot open|cannot find -l:?(lib)?cuda\b"
    ),
    "Look for Xid errors in dmesg, and use another GPU or reboot.": (
        r"uncorrectable (ECC|NVLink) error|GPU is lost|fallen off the bus"
    ),
    "Another process has exclusive use of the GPU. End it, or use another GPU.": r"is/are busy or unavailable",
    "Install gcc, g++, Python's headers and a CUDA toolkit that fits torch, and set CUDA_HOME to it.": (
        rf"Failed to find C(\+\+)? compiler|No working C\+\+ compiler|Could not find nvcc|cannot execute .cc1"
        rf"|No such file or directory: '{_TOOL}'|(?<!\S){_TOOL}: (command not found|not found|No such file)"
        r"|fatal error: (Python|cuda\w*|cublas\w*|curand\w*|cusparse|nvrtc)\.h: No such file|cannot find -lcudart"
        r"|nvcc fatal\s*: (Unsupported gpu architecture|Value 'c\+\+\d+')|unsupported GNU version"
        r"|unrecognized command.line option .-std=|CUDA toolkit headers are incompatible"
    ),
    "Install that program, or put it on PATH.": rf"{_NO_PROGRAM} \S+",
    "The compiler ran out of memory. Set MAX_JOBS to a small number.": r"Killed signal terminated program",
    "Install the system library, or install the engine again so that it fits its torch and CUDA.": (
        r"cannot open shared object file|version .(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found|\.so\S*: undefined symbol"
    ),
    SHARED_MEMORY: (
        r"Insufficient space in /dev/shm|while creating shared memory segment|unable to write to file </torch_"
    ),
    "Run again with NCCL_DEBUG=INFO for the reason. Often /dev/shm is too small, or NCCL_P2P_DISABLE=1 is needed.": (
        r"ncclSystemError|unhandled system error|peer access is not supported"
    ),
    "Raise the limits on open files and processes (ulimit -n, ulimit -u, --pids-limit).": (
        r"Too many open files|can't start new thread"
    ),
    "Another process took the port. Run the case again.": r"Address already in use|EADDRINUSE",
    "Set TMPDIR to a shorter path.": r"AF_UNIX path too long|ipc path .* is longer than",
    "The engines keep compiled kernels under HOME. Set HOME to a writable folder, and USER to any name.": (
        r"Read-only file system: '|Permission denied: '\S*/\.(cache|config|triton|nv|tilelang)\b|uid not found"
    ),
}


def text_of(errors: Iterable[BaseException]) -> str:
    """Return the full text of some exceptions, with the output of any command whose failure they report."""
    parts: list[object] = []
    for error in errors:
        parts += [error, error.stdout, error.stderr] if isinstance(error, subprocess.CalledProcessError) else [error]
        # Only the frame tells a missing program from a missing file.
        starting = any(frame.f_code.co_name == "_execute_child" for frame, _ in traceback.walk_tb(error.__traceback__))
        if starting and isinstance(error, FileNotFoundError):
            parts.append(f"{_NO_PROGRAM} {error.filename}")
    return "\n".join(part.decode(errors="replace") if isinstance(part, bytes) else str(part) for part in parts if part)


def attributed(crash: Crash, text: str) -> Crash | None:
    """Return `crash` as a failure of the machine if `text` shows that it is one, or else None."""
    for fix, pattern in _FIXES.items():
        if found := re.search(pattern, text):
            if fix == _NO_DRIVER and os.environ.get("CUDA_VISIBLE_DEVICES") == "":
                return None  # on the CPU route there is meant to be no GPU
            # The summary of a failed build is cut off long before the compiler's message.
            return of_the_machine(crash, fix if found[0] in crash.exception else f'It reports "{found[0]}". {fix}')
    return None


def of_the_machine(crash: Crash, fix: str) -> Crash:
    exception = f'The machine is at fault: {crash.exception}\n{fix} "difftest doctor" checks the machine.'
    return replace(crash, kind="could-not-test", exception=exception)
