"""A replacement for `Runner` that sends cases to Ray.

Ray's driver runs in a separate process, for two reasons. Ray takes over signals and the terminal. And when it loses the
cluster, it exits the process with the code that difftest uses for "diverged".
"""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from difftest.case import Case
from difftest.cluster.task_options import Job, TaskOptions
from difftest.errors import BadUsage, CouldNotTest, DifftestError, MissingExtra
from difftest.findings import CaseResult

_ADDRESS = re.compile(r"(?:ray://)?(?:\[(?P<six>[\da-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII)
_CONNECT_SECONDS, _JOIN_SECONDS, _LEAVE_SECONDS = 10, 90, 15


def usable_address(address: str) -> str:
    """Return `address` after checking its syntax and that Ray is installed."""
    found = _ADDRESS.fullmatch(address)
    if address != "auto" and not (found and 0 < int(found["port"]) < 2**16):
        raise BadUsage(f'--ray: expected HOST:PORT, such as 10.0.0.1:6379, or "auto", found "{address}".')
    if importlib.util.find_spec("ray") is None:
        raise MissingExtra.of("--ray needs Ray, in the cluster's version.", "ray>=2.49")
    return address


class Cluster(contextlib.ExitStack):
    """A connection to a Ray cluster. Exiting the context stops the driver process."""

    def __init__(self, address: str, options: TaskOptions, *, progress: Callable[[str], None]) -> None:
        super().__init__()
        self._address, self._options, self._progress = address, options, progress
        self._log = options.out / "logs" / "ray.log"

    def run_all(self, runs: Sequence[tuple[Case, str | None]]) -> Iterator[tuple[int, CaseResult | DifftestError]]:
        """Yield each run's index and outcome, in order of completion."""
        return self.run_jobs(runs)

    def run_jobs(self, runs: Sequence[tuple[Case, Job]]) -> Iterator[tuple[int, Any]]:
        """Like `run_all`, but a function in place of a dtype is called with the node's runner, on one CPU."""
        if not runs:
            return
        self._join()
        left = set(range(len(runs)))
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send(list(runs))
            while left:
                message = self._pipe.recv()
                if isinstance(message, str):
                    self._progress(message)
                else:
                    left.remove(message[0])
                    yield message
        for index in sorted(left):
            yield index, CouldNotTest(f"The connection to the Ray cluster ended before this run did. See {self._log}")

    def _join(self) -> None:
        self._progress(f"Connecting to Ray at {self._address}")
        self._start(self._check_port())
        try:
            self._pipe.send((self._address, self._options))
            problem = self._pipe.recv() if self._pipe.poll(_JOIN_SECONDS) else f"no answer in {_JOIN_SECONDS} s"
        except (EOFError, ConnectionError):
            problem = "its driver ended"
        if problem:
            raise CouldNotTest(
                f"Cannot join the Ray cluster at {self._address}: {problem.rstrip('.')}. Run difftest on a machine "
                f"that is a node of it, with the same versions of Ray and Python. See {self._log}"
            )

    def _check_port(self) -> bool:
        """Fail fast on a closed port, which Ray would retry for minutes. Return whether the address is on loopback."""
        found = _ADDRESS.fullmatch(self._address)
        if found is None:
            return False
        try:
            with socket.create_connection((found["six"] or found["host"], int(found["port"])), _CONNECT_SECONDS) as tcp:
                return tcp.getpeername()[0] in ("127.0.0.1", "::1")
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
            raise CouldNotTest(f"Cannot reach Ray at {self._address}: {why}. Give the head node's address.") from None

    def _start(self, on_loopback: bool) -> None:
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "RAY_USAGE_STATS_ENABLED": "0"}
        if on_loopback:
            # Otherwise Ray replaces the address with the one from which this machine reaches a public DNS server.
            env.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("wb") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "difftest.cluster.driver", str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # only this process gets Ctrl-C, and shuts down in order
            )
        self.callback(self._leave)

    def _leave(self) -> None:
        self._pipe.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._driver.wait(_LEAVE_SECONDS)
        finally:
            self._driver.kill()
            self._driver.wait()
