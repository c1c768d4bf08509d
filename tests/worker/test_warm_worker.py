"""A worker forks sessions only from a process that has not initialised CUDA. The CUDA driver is faked."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

FAKES = """
import ctypes, os, sys, types

driver, imported, real = os.environ["DRIVER"], False, ctypes.CDLL


def library(name, *arguments, **options):
    if name != "libcuda.so.1":
        return real(name, *arguments, **options)
    if driver == "absent":
        raise OSError(f"{name}: cannot open shared object file")
    started = imported and os.environ["IMPORT"] == "starts the driver"
    return types.SimpleNamespace(cuDeviceGetCount=lambda count: 0 if started else 999 if driver == "odd" else 3)


class Adapter:
    def environment(gpu, fork):
        return {}

    def preload():
        global imported
        imported = True
        if os.environ["IMPORT"] == "starts torch":
            sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=lambda: True))


ctypes.CDLL = library
sys.modules["__main__"].serve = lambda adapter, jobs: os.write(jobs, b"warm" if imported else b"cold")
"""


@pytest.mark.parametrize(
    ("flags", "driver", "importing", "parent"),
    [
        ("fork", "absent", "is harmless", "warm"),
        ("fork", "absent", "starts torch", "cold"),
        ("fork", "idle", "starts the driver", "cold"),
        ("gpu ahead", "idle", "is harmless", "warm"),
        ("gpu ahead", "idle", "starts the driver", "cold"),
        ("gpu ahead", "idle", "starts torch", "cold"),
        ("gpu ahead", "absent", "is harmless", "cold"),
        ("gpu ahead", "odd", "is harmless", "cold"),
        ("gpu", "idle", "is harmless", "cold"),
    ],
)
def test_the_worker_preloads_only_if_cuda_stays_uninitialised(tmp_path, flags, driver, importing, parent):
    (tmp_path / "fakes.py").write_text(FAKES)
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    environment = os.environ | {"PYTHONPATH": paths, "DRIVER": driver, "IMPORT": importing}
    (control, theirs), (jobs, their_jobs), (lifeline, their_lifeline) = (socket.socketpair() for _ in range(3))
    command = [sys.executable, "-m", "difftest.worker", "fakes:Adapter", str(theirs.fileno()), "[]"]
    worker = subprocess.Popen(
        [*command, *flags.split()], env=environment, pass_fds=[theirs.fileno()], start_new_session=True
    )
    with worker, control, jobs, lifeline:
        with theirs, their_jobs, their_lifeline:
            socket.send_fds(control, [bytes(tmp_path / "log")], [their_jobs.fileno(), their_lifeline.fileno()])
        jobs.settimeout(120)
        assert jobs.recv(4).decode() == parent
    assert worker.returncode == 0
