"""The process that joins the cluster. It lasts until `Cluster` lets go of the pipe, as it also does by dying.

It is sent the address and the terms, and answers with what went wrong, or None. It is then sent the runs, and answers
with lines of progress and with each run's index and outcome.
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
    pipe, unwanted = Connection(int(descriptor)), threading.Event()
    threading.Thread(target=_watch, args=(pipe, unwanted), daemon=True).start()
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
            while tasks.left and not unwanted.is_set():
                tasks.advance()
    ray.shutdown()


def _join(address: str, options: TaskOptions) -> None:
    # A task with no GPU of its own is to see none.
    environment = {"py_modules": [str(PACKAGE)], "env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}}
    # Ray puts the current folder first on every node's path, where another difftest may lie.
    with contextlib.chdir(options.out / "logs"):
        ray.init(address, runtime_env=environment, log_to_driver=False)


def _watch(pipe: Connection, unwanted: threading.Event) -> None:
    """Ray can block for minutes. It ends the tasks of a driver that has died, too."""
    hang_up = select.poll()
    hang_up.register(pipe.fileno(), select.POLLHUP)
    hang_up.poll()
    unwanted.set()
    time.sleep(_GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
