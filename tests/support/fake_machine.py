"""A machine with NVIDIA's driver and compilers, as far as difftest's checks can see. It runs no kernel."""

import subprocess
import venv
from pathlib import Path

from difftest.environments import devices
from difftest.environments.checks import driver

_LIBCUDA = """
#include <stdlib.h>
#include <string.h>
static int set(int *to, const char *name) { *to = atoi(getenv(name)); return 0; }
int cuInit(int flags) { return atoi(getenv("FAKE_INIT")); }
int cuGetErrorString(int code, const char **text) { *text = "system not yet initialized"; return 0; }
int cuDriverGetVersion(int *to) { return set(to, "FAKE_CUDA"); }
int cuDeviceGetCount(int *to) { *to = 1; return 0; }
int cuDeviceGet(int *to, int index) { *to = index; return 0; }
int cuDeviceGetName(char *to, int size, int device) { strcpy(to, "NVIDIA Fake"); return 0; }
int cuDeviceGetAttribute(int *to, int key, int device) { return set(to, key == 75 ? "FAKE_MAJOR" : "FAKE_MINOR"); }
int cuDeviceTotalMem_v2(size_t *to, int device) { *to = 80ul << 30; return 0; }
"""


def build_libcuda(folder):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True)
    return folder


def program(path, output, code=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\nexit {code}\n")
    path.chmod(0o755)


def forget_the_driver():
    devices._nvidia_gpus.cache_clear()
    driver._release.cache_clear()


class FakeMachine:
    """One Hopper GPU with a driver for CUDA 13.0, and every compiler. PATH has nothing else."""

    def __init__(self, folder: Path, libcuda: Path, monkeypatch):
        self.folder, self.tools, self.toolkit = folder, folder / "tools", folder / "cuda"
        program(self.tools / "nvidia-smi", "GPU 0: NVIDIA Fake (UUID: GPU-aa11-00) 580.65.06")
        program(self.tools / "gcc", "gcc (Debian 12.2.0-14) 12.2.0")
        program(self.tools / "c++", "c++ (Debian 12.2.0-14) 12.2.0")
        self.nvcc("13.0")
        variables = {"PATH": self.tools, "LD_LIBRARY_PATH": libcuda, "CUDA_HOME": self.toolkit}
        for name, value in (variables | {"FAKE_INIT": 0, "FAKE_CUDA": 13000, "FAKE_MAJOR": 9, "FAKE_MINOR": 0}).items():
            monkeypatch.setenv(name, str(value))
        for name in ("CC", "CXX", "CUDA_PATH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        forget_the_driver()

    def nvcc(self, release):
        program(self.toolkit / "bin" / "nvcc", f"Cuda compilation tools, release {release}, V{release}.88")

    def interpreter(self, engine, cuda):
        """Return an interpreter with the engine, its ninja and a torch for `cuda`. None of them can be imported."""
        venv.create(home := self.folder / engine, symlinks=True)
        (packages,) = home.glob("lib/*/site-packages")
        for name in (engine, "torch"):
            (packages / name).mkdir()
            (packages / name / "__init__.py").write_text("raise RuntimeError('imported')")
        (packages / "torch" / "version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
        program(home / "bin" / "ninja", "1.13.0")
        return home / "bin" / "python"
