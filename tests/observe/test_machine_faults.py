"""A crash that the machine or the install caused is "could not test", and one that an engine may cause is not."""

import subprocess

import pytest

from difftest.environments.checks import space
from difftest.observe import crash
from difftest.runner.process.session import JobFailed
from difftest.runner.started_engine import StartedEngine
from difftest.trace.capture import Crash


def described(error):
    try:
        try:
            raise error
        except Exception as cause:
            raise RuntimeError("the worker failed") from cause
    except RuntimeError as wrapped:
        return crash.describe(wrapped)


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12040)."), "Update NVIDIA's driver"),
        (RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain."), "Update NVIDIA's"),
        (RuntimeError("Error 802: system not yet initialized"), "nvidia-fabricmanager"),
        (ImportError("libcuda.so.1: cannot open shared object file"), "--gpus all"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "Xid"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "exclusive use"),
        (FileNotFoundError(2, "No such file or directory", "ninja"), "Install gcc"),
        (RuntimeError("Failed to find C compiler."), "Install gcc"),
        (RuntimeError(f"Build failed: {'-Iinclude ' * 200}\n/bin/sh: 1: /cuda/bin/nvcc: not found"), "nvcc: not found"),
        (subprocess.CalledProcessError(1, "gcc", stderr=b"fatal error: Python.h: No such file"), "Python's headers"),
        (RuntimeError("nvcc fatal   : Unsupported gpu architecture 'compute_100a'"), "CUDA_HOME"),
        (RuntimeError("c++: fatal error: Killed signal terminated program cc1plus"), "MAX_JOBS"),
        (ImportError("libnuma.so.1: cannot open shared object file"), "system library"),
        (RuntimeError("Insufficient space in /dev/shm for a queue: 160 MiB required"), "--ipc=host"),
        (RuntimeError("NCCL error: unhandled system error"), "NCCL_DEBUG"),
        (OSError(24, "Too many open files"), "ulimit"),
        (OSError("AF_UNIX path too long"), "TMPDIR"),
        (PermissionError(13, "Permission denied", "/.cache"), "HOME"),
    ],
)
def test_a_fault_of_the_machine_is_named_with_its_fix(error, fix, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = described(error)
    assert found.kind == "could-not-test"
    assert found.exception.startswith("The machine is at fault: ")
    assert fix in found.exception


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        RuntimeError("NCCL error: unhandled cuda error"),
        RuntimeError("nvcc -c norm.cu\nnorm.cu(7): error: static assertion failed\nninja: build stopped"),
        RuntimeError("norm.cu:1:10: fatal error: norm.h: No such file or directory"),
        KeyError("model.layers.0.acc: not found"),
        FileNotFoundError(2, "No such file or directory", "model/config.json"),
    ],
)
def test_a_fault_that_the_engine_may_cause_stays_a_crash(error):
    assert described(error).kind == "raised"


def test_a_missing_program_is_the_machines(tmp_path):
    with pytest.raises(FileNotFoundError) as missing:
        subprocess.run(["lscpu"], env={"PATH": str(tmp_path)})
    found = described(missing.value)
    assert (found.kind, "Install that program" in found.exception) == ("could-not-test", True)


def after(seen, logged, folder):
    class Failing:
        log = folder / "engine.log"

        def call(self, job):
            raise JobFailed(seen)

    Failing.log.write_text(logged)
    engine = StartedEngine(Failing(), folder, 1)
    engine.call("start")
    return engine.crash


@pytest.mark.parametrize(("level", "kind"), [("ERROR", "could-not-test"), ("WARNING", "raised")])
def test_a_process_that_fails_before_it_has_hooks_is_read_from_the_log(level, kind, tmp_path):
    logged = f"(EngineCore pid=7) {level} 01-01 [core.py:9] RuntimeError: Insufficient space in /dev/shm for a queue\n"
    assert after(Crash(exception="RuntimeError: the core did not start"), logged, tmp_path).kind == kind


@pytest.mark.parametrize(("needed", "kind"), [(2**60, "could-not-test"), (0, "killed")])
def test_a_bus_error_is_the_machines_only_if_shared_memory_is_short(needed, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_FOR_RANKS", needed)
    assert after(Crash(kind="killed", exception="It was killed by SIGBUS."), "", tmp_path).kind == kind
