"""GPU detection and locking. The tests fake the drivers' listings, so they need no GPU."""

import subprocess
import sys
import threading

import pytest

from difftest.environments import cache_dir, devices
from difftest.environments.devices import gpu_count, hold_gpus, visible_gpus

LISTING = """GPU 0: NVIDIA H100 (UUID: GPU-bb11-00)
GPU 1: NVIDIA H100 (UUID: GPU-aa22-00)
GPU 2: NVIDIA H100 (UUID: GPU-aa33-00)
  MIG 1g.10gb     Device  0: (UUID: MIG-cc44-00)"""


@pytest.fixture(autouse=True)
def machine(index, tmp_path, monkeypatch):
    (tmp_path / "dev" / "dri").mkdir(parents=True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(devices, "AMD_TOPOLOGY", tmp_path / "nodes")
    devices._nvidia_gpus.cache_clear()
    yield
    devices._nvidia_gpus.cache_clear()


@pytest.fixture
def nvidia(tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{LISTING}'")
    (tmp_path / "nvidia-smi").chmod(0o755)


def test_no_gpu_takes_no_lock(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert gpu_count() == 0
    with hold_gpus({}, pytest.fail):
        assert not cache_dir().exists()


@pytest.mark.parametrize(
    ("visible", "count"),
    [("", 0), ("-1", 0), ("1", 1), ("2, 0", 2), ("0,7,1", 1), ("GPU-aa2,0", 2), ("GPU-aa", 0), ("MIG-cc44-00", 1)],
)
def test_cuda_visible_devices(nvidia, visible, count, monkeypatch):
    assert gpu_count() == 3
    assert gpu_count({"CUDA_VISIBLE_DEVICES": visible}) == count
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_count() == count


def test_device_files_are_used_without_nvidia_smi(tmp_path):
    for name in ("nvidia4", "nvidia10", "nvidiactl", "nvidia-uvm"):
        (tmp_path / "dev" / name).touch()
    assert visible_gpus({}) == ["GPU-4", "GPU-10"]


def test_amd_counts_only_gpus_that_this_process_was_given(tmp_path):
    for node, (simds, minor) in enumerate([(0, 0), (304, 128), (304, 129), (304, 130)]):
        (tmp_path / "nodes" / str(node)).mkdir(parents=True)
        (tmp_path / "nodes" / str(node) / "properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    for name in ("kfd", "dri/renderD128", "dri/renderD130"):
        (tmp_path / "dev" / name).touch()
    assert gpu_count() == 2
    assert gpu_count({"CUDA_VISIBLE_DEVICES": "1"}) == 1
    assert visible_gpus({"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "0"}) == ["GPU-renderD130"]


def test_a_gpu_has_one_holder_until_that_process_dies(nvidia):
    script = (
        "from difftest.environments.devices import hold_gpus\n"
        "with hold_gpus({'CUDA_VISIBLE_DEVICES': 'GPU-bb,GPU-aa2'}, print): print('held', flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with hold_gpus({"CUDA_VISIBLE_DEVICES": "2"}, pytest.fail):
            pass
        waits = []

        def wait(message):
            waits.append(message)
            threading.Thread(target=holder.kill).start()

        with hold_gpus({"CUDA_VISIBLE_DEVICES": "0,1"}, wait):
            assert waits[0].startswith("Waiting for GPU-aa22-00")
    with hold_gpus({}, pytest.fail):
        pass
