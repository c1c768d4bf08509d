"""``python -m difftest.engines.worker ADAPTER FD NAMES [gpu] [fork]``: the parent of an interpreter's sessions.

NAMES is a JSON list of the environment variables that the case set, which difftest then leaves alone.

With ``fork`` it imports the engine once, so that each session starts in about a second. It runs no model and starts
no thread. Without it, as on a GPU, where importing can start CUDA, each session imports the engine for itself.
"""

from __future__ import annotations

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

from difftest.engines import keeper, session
from difftest.engines.base import Adapter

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
    with _ending_with_driver(int(descriptor)):
        unsafe = "fork" in flags and not _preloaded(adapter)
    if unsafe:
        arguments = [adapter_path, descriptor, set_by_case, *set(flags) - {"fork"}]
        os.execv(sys.executable, [sys.executable, "-m", "difftest.engines.worker", *arguments])

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(descriptor)) as control:
        while True:
            log, descriptors, _, _ = socket.recv_fds(control, 4096, 2)
            if not descriptors:
                os._exit(0)  # unwinding an engine's imports takes seconds, and there is nothing to save
            jobs, lifeline = descriptors
            if os.fork() == 0:
                control.close()
                keeper.keep(partial(session.serve, adapter, jobs), jobs, lifeline, os.fsdecode(log))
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
    return torch is None or not torch.cuda.is_initialized()


if __name__ == "__main__":
    main(*sys.argv[1:])
