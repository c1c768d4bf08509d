"""The process that joins the Ray cluster. It runs until `Cluster` closes the pipe or its process dies.

It receives the address and the `TaskOptions`, and replies with an error message or None. It then receives the runs, and
sends back progress lines and each run's index and outcome.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

import ray

from difftest.cluster.task_options import PACKAGE, TaskOptions
from difftest.cluster.tasks import Tasks

_GRACE_SECONDS = 5


def main(descriptor: str) -> None:
    pipe, disconnected = Connection(int(descriptor)), threading.Event()
    threading.Thread(target=_exit_on_disconnect, args=(pipe, disconnected), daemon=True).start()
    address, options = pipe.recv()
    try:
        _join(address, options)
    except Exception as error:
        traceback.print_exc()
        pipe.send(" ".join(str(error).split()) or type(error).__name__)
        return
    with contextlib.suppress(EOFError, BrokenPipeError):
        pipe.send(None)
        with contextlib.closing(Tasks(pipe.recv(), options, pipe.send)) as tasks:
            while tasks.left and not disconnected.is_set():
                tasks.advance()
    ray.shutdown()


def _join(address: str, options: TaskOptions) -> None:
    # A task that requests no GPU must not see any.
    environment = {"py_modules": [str(PACKAGE)], "env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}}
    # Ray puts the current folder first on every node's path, and that folder may hold another copy of difftest.
    with contextlib.chdir(options.out / "logs"):
        ray.init(address, runtime_env=environment, log_to_driver=False)


def _exit_on_disconnect(pipe: Connection, disconnected: threading.Event) -> None:
    """Force an exit soon after the pipe closes, since Ray can block for minutes. Ray ends a dead driver's tasks."""
    hang_up = select.poll()
    hang_up.register(pipe.fileno(), select.POLLHUP)
    hang_up.poll()
    disconnected.set()
    time.sleep(_GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
