"""``python -m difftest.worker ADAPTER FD NAMES [gpu] [fork] [ahead]``: the parent of an interpreter's sessions.

NAMES is a JSON list of the environment variables that the case set, which difftest then leaves alone.

With ``fork`` it imports the engine once, so that each session starts in about a second. It runs no model and starts
no thread. Without it, as on a GPU, where importing can start CUDA, each session imports the engine for itself.
``ahead`` imports it there too, provided that CUDA's driver can confirm afterwards that it was not started.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from difftest.engines.base import Adapter
from difftest.worker import supervisor
from difftest.worker.jobs import serve

_CUDA_SUCCESS, _CUDA_NOT_INITIALIZED = 0, 3
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EVERY_ROUTE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "TOKENIZERS_PARALLELISM": "false",
    # Asking whether there is a GPU must not start CUDA in a process that will fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A thread pool does not survive a fork. The process that runs the model raises the count for itself.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    # Triton otherwise multiplies float32 as TF32. Sixteen-bit runs are not affected.
    "TRITON_F32_DEFAULT": "ieee",
}


def main(adapter_path: str, descriptor: str, set_by_case: str, *flags: str) -> None:
    adapter: type[Adapter] = pkgutil.resolve_name(adapter_path)
    ours = _EVERY_ROUTE | adapter.environment(gpu="gpu" in flags, fork="fork" in flags)
    os.environ.update({name: value for name, value in ours.items() if name not in json.loads(set_by_case)})
    ahead = "fork" in flags or ("ahead" in flags and _cuda_started() is False)
    with _ending_with_driver(int(descriptor)):
        unsafe = ahead and not _preloaded(adapter)
    if unsafe:
        arguments = [adapter_path, descriptor, set_by_case, *set(flags) - {"fork", "ahead"}]
        os.execv(sys.executable, [sys.executable, "-m", "difftest.worker", *arguments])

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(descriptor)) as control:
        while True:
            log, descriptors, _, _ = socket.recv_fds(control, 4096, 2)
            if not descriptors:
                os._exit(0)  # unwinding an engine's imports takes seconds, and there is nothing to save
            jobs, lifeline = descriptors
            if os.fork() == 0:
                control.close()
                supervisor.keep(partial(serve, adapter, jobs), jobs, lifeline, os.fsdecode(log))
            os.close(jobs)
            os.close(lifeline)


@contextmanager
def _ending_with_driver(control: int) -> Iterator[None]:
    """An import takes long enough for the driver to be killed meanwhile. A timer watches, since a thread may not."""
    hang_up = select.poll()
    hang_up.register(control, select.POLLHUP)

    def look(number: int, frame: object) -> None:
        if hang_up.poll(0):
            os.killpg(os.getpid(), signal.SIGKILL)  # the driver gave this process a group of its own

    signal.signal(signal.SIGALRM, look)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _preloaded(adapter: type[Adapter]) -> bool:
    """False if forking is unsafe. A failed import is left for the session to meet again, and to report."""
    gc.disable()
    try:
        adapter.preload()
    except Exception:
        traceback.print_exc()
        return False
    gc.freeze()  # the engines collect garbage many times while they start
    gc.enable()
    torch = sys.modules.get("torch")
    return not (_cuda_started() or (torch is not None and torch.cuda.is_initialized()))


def _cuda_started() -> bool | None:
    """By any library, which torch would not know of. Asking starts nothing. None without NVIDIA's driver."""
    try:
        answer = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    except (OSError, AttributeError):
        return None
    return {_CUDA_SUCCESS: True, _CUDA_NOT_INITIALIZED: False}.get(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
