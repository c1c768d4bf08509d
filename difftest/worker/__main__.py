"""The worker, which forks a session for each run: ``python -m difftest.worker ADAPTER FD NAMES [gpu] [fork] [ahead]``.

NAMES is a JSON list of the environment variables that the case set, which difftest does not override.

With ``fork``, the worker imports the engine once, so that each session starts in about a second. It runs no model and
starts no thread. Without ``fork``, each session imports the engine itself: on a GPU, the import can initialise CUDA.
With ``ahead``, the worker imports the engine even on a GPU, provided that the CUDA driver confirms, before and after,
that it has not been initialised.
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
from difftest.worker import imports, supervisor
from difftest.worker.environment import OFFLINE
from difftest.worker.jobs import serve

_CUDA_SUCCESS, _CUDA_NOT_INITIALIZED = 0, 3
_COMMON_ENVIRONMENT = OFFLINE | {
    "TOKENIZERS_PARALLELISM": "false",
    # Checking for a GPU must not initialise CUDA in a process that will fork.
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
    ours = _COMMON_ENVIRONMENT | adapter.environment(gpu="gpu" in flags, fork="fork" in flags)
    os.environ.update({name: value for name, value in ours.items() if name not in json.loads(set_by_case)})
    ahead = "fork" in flags or ("ahead" in flags and _cuda_started() is False)
    with _exiting_with_driver(int(descriptor)):
        unsafe = ahead and not _preloaded(adapter)
    if unsafe:
        arguments = [adapter_path, descriptor, set_by_case, *set(flags) - {"fork", "ahead"}]
        os.execv(sys.executable, [sys.executable, "-m", "difftest.worker", *arguments])

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(descriptor)) as control:
        while True:
            log, descriptors, _, _ = socket.recv_fds(control, 4096, 2)
            if not descriptors:
                os._exit(0)  # a normal exit takes seconds once an engine is imported, and there is nothing to save
            jobs, lifeline = descriptors
            if os.fork() == 0:
                control.close()
                supervisor.supervise(partial(serve, adapter, jobs), jobs, lifeline, os.fsdecode(log))
            os.close(jobs)
            os.close(lifeline)


@contextmanager
def _exiting_with_driver(control: int) -> Iterator[None]:
    """Kill this process group if the driver dies during the block, as it can during a slow import.

    A timer signal polls the driver's socket, because a process that will fork must not start a thread.
    """
    hang_up = select.poll()
    hang_up.register(control, select.POLLHUP)

    def check_driver(number: int, frame: object) -> None:
        if hang_up.poll(0):
            os.killpg(os.getpid(), signal.SIGKILL)  # the driver made this process a group leader

    signal.signal(signal.SIGALRM, check_driver)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _preloaded(adapter: type[Adapter]) -> bool:
    """Import the engine, and return whether it is safe to fork.

    A failed import also returns False. The session then repeats the import and reports the error.
    """
    gc.disable()
    try:
        with imports.recording():
            adapter.preload()
    except Exception:
        traceback.print_exc()
        return False
    gc.freeze()  # the engines collect garbage many times while they start
    gc.enable()
    torch = sys.modules.get("torch")
    return not (_cuda_started() or (torch is not None and torch.cuda.is_initialized()))


def _cuda_started() -> bool | None:
    """Return whether any library has initialised CUDA, which torch alone cannot tell.

    The query does not initialise CUDA. Return None if NVIDIA's driver is absent or gives an unexpected answer.
    """
    try:
        answer = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    except (OSError, AttributeError):
        return None
    return {_CUDA_SUCCESS: True, _CUDA_NOT_INITIALIZED: False}.get(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
