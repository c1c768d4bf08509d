"""The checks that a run makes before it installs or starts an engine, on a fake driver and fake compilers."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from difftest.case import Setup, load_case
from difftest.environments import checks, commands, store
from difftest.environments.checks import compilers, space
from difftest.environments.checks.survey import Gpu, Survey
from difftest.environments.interpreter import activated
from difftest.errors import CouldNotTest
from difftest.findings import Verdict
from difftest.runner import Runner
from difftest.runner.process.workers import Worker
from tests.support.fake_machine import FakeMachine, build_libcuda, forget_the_driver, program

SGLANG = Setup(name="sglang", engine="sglang")


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return build_libcuda(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(libcuda, index, tmp_path, monkeypatch):
    yield FakeMachine(tmp_path, libcuda, monkeypatch)
    forget_the_driver()


@pytest.fixture
def refusal(write_case, tmp_path):
    """Runs a case that must be refused before any question about installing, and gives the reason."""

    def run(**keys):
        with Runner(tmp_path / "out", consent=pytest.fail) as runner:
            (result,) = runner.run(load_case(write_case("llama", "sglang", **keys)), "float32").engines
        assert result.verdict is Verdict.ERROR
        return result.reason

    return run


def test_a_sound_machine_passes_before_the_engine_is_installed(machine):
    assert [(check.status, check.detail) for check in checks.for_gpu(SGLANG)] == [
        ("ok", "NVIDIA's driver 580.65.06, for CUDA 13.0; 1 x NVIDIA Fake (capability 9.0, 80 GiB)."),
        ("ok", "Its torch is built for CUDA 13.2."),
        ("ok", "C 12.2, C++ 12.2, nvcc 13.0."),
    ]


def test_a_failing_nvidia_smi_is_an_error_and_not_a_machine_without_gpus(machine, refusal, monkeypatch):
    program(machine.tools / "nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch", 18)
    assert "exit code 18: Failed to initialize NVML" in refusal(requires={"gpus": 1})
    with pytest.raises(CouldNotTest, match='CUDA_VISIBLE_DEVICES=""'):
        commands.install_named(["vllm"], pytest.fail)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [check.status for check in checks.for_gpu(SGLANG)] == ["ok"]


def test_a_working_driver_without_a_gpu_leaves_the_cpu_route(machine):
    program(machine.tools / "nvidia-smi", "No devices were found", 6)
    assert [check.status for check in checks.for_gpu(SGLANG)] == ["ok"]


def test_a_missing_compiler_is_found_before_installing(machine, refusal, monkeypatch):
    (machine.tools / "gcc").unlink()
    assert "no working C compiler, which Triton needs. Install gcc" in refusal()
    assert store.stored() == []
    checks.require(SGLANG.model_copy(update={"url": "http://127.0.0.1:8000"}))
    monkeypatch.setenv("DIFFTEST_MACHINE_CHECKS", "0")
    checks.require(SGLANG)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FAKE_CUDA": "12080"}, "built for CUDA 13.2, and the driver supports only CUDA 12.8. Update .* to 580"),
        ({"FAKE_MAJOR": "7"}, "needs compute capability 7.5. The NVIDIA Fake has 7.0"),
        ({"FAKE_INIT": "802"}, "cannot start CUDA: error 802, system not yet initialized"),
        ({"CUDA_HOME": "/gone"}, "/gone has no working bin/nvcc"),
    ],
)
def test_what_would_crash_the_engine_is_named(machine, variables, message):
    with pytest.raises(CouldNotTest, match=message):
        checks.require(SGLANG.model_copy(update={"env": variables}))


@pytest.mark.parametrize("cuda", ["12.8", None])
def test_an_old_driver_serves_a_build_for_it_or_for_no_gpu(machine, cuda):
    setup = Setup(name="own", engine="sglang", python=machine.interpreter("sglang", cuda), env={"FAKE_CUDA": "12040"})
    checks.require(setup)
    assert checks.for_gpu(setup)[-1].detail.endswith("ninja 1.13." if cuda else "will not use the GPU.")


@pytest.mark.parametrize(
    ("engine", "changed", "statuses"),
    [
        ("sglang", {"toolkit": None, "nvcc": None}, ["ok"]),
        ("vllm", {"toolkit": None, "nvcc": None}, ["warning"]),
        ("vllm", {"toolkit": None, "nvcc": None, "cubins": True}, ["ok"]),
        ("sglang", {"nvcc": "11.5"}, ["failed"]),
        ("sglang", {"nvcc": "12.4"}, ["ok"]),
        ("sglang", {"nvcc": "12.4", "gpus": (Gpu("B200", "10.0", 0),)}, ["failed"]),
        ("sglang", {"cxx": None, "ninja": None}, ["failed", "failed"]),
        ("vllm", {"headers": False}, ["failed"]),
    ],
)
def test_each_engine_needs_its_own_compilers(engine, changed, statuses):
    versions = dict.fromkeys(("torch_cuda", "python", "c", "cxx", "ninja", "nvcc", "wheel_nvcc"), "13.0")
    found = Survey(**versions | {"headers": True, "toolkit": "/cuda", "cubins": False} | changed)
    assert [check.status for check in compilers.compilers(found, engine)] == statuses


def test_dockers_default_shared_memory_stops_only_several_ranks(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**26, free=2**26))
    vllm = Setup(name="vllm", engine="vllm")
    checks.require(vllm)
    with pytest.raises(CouldNotTest, match=r"64 MiB free.*--ipc=host"):
        checks.require(vllm, ranks=2)
    assert space.disk().status == "failed"


def test_a_worker_finds_the_tools_beside_its_interpreter(tmp_path):
    (real := tmp_path / "real").write_text('#!/bin/sh\necho "$PATH"')
    real.chmod(0o755)
    (tmp_path / "bin").mkdir()
    (python := tmp_path / "bin" / "python").symlink_to(real)
    worker = Worker(python, "vllm", {}, tmp_path, tmp_path / "log")
    worker._process.wait()
    worker.close()
    assert worker.log.read_text().strip() == f"{tmp_path / 'bin'}:{os.environ['PATH']}"


def test_a_folder_that_is_on_the_path_keeps_its_place():
    path = f"/cuda/bin:{Path(sys.executable).parent}/"
    assert activated(Path(sys.executable), {"PATH": path}) == {"PATH": path}
