"""Print, as JSON, what an interpreter has for running on a GPU: its torch build, the driver and the compilers.

This file's text is run in that interpreter, so it needs only the standard library. It does not import torch.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import util
from pathlib import Path
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute


def _folders(package: str) -> list[Path]:
    spec = util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _torch_cuda() -> str | None:
    for file in (folder / "version.py" for folder in _folders("torch")):
        if file.exists() and (found := re.search(r"^cuda\b.*= *['\"]([\d.]+)", file.read_text(), re.MULTILINE)):
            return found[1]
    return None


def _driver() -> dict[str, Any]:
    """Ask the library that torch will load, which may be a forward-compatibility one and newer than the driver."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"driver_error": str(error)}

    def number(function: Any, *arguments: int) -> int:
        value = ctypes.c_size_t()
        function(ctypes.byref(value), *arguments)
        return value.value

    def gpu(index: int) -> dict[str, Any]:
        device, name = number(cuda.cuDeviceGet, index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        parts = (number(cuda.cuDeviceGetAttribute, key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
        memory = number(cuda.cuDeviceTotalMem_v2, device)
        return {"name": name.value.decode(errors="replace"), "capability": "{}.{}".format(*parts), "memory": memory}

    if code := cuda.cuInit(0):
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(code, ctypes.byref(text))
        return {"driver_error": f"error {code}, {(text.value or b'unknown').decode()}"}
    version = number(cuda.cuDriverGetVersion)
    gpus = [gpu(index) for index in range(number(cuda.cuDeviceGetCount))]
    return {"driver_cuda": f"{version // 1000}.{version % 1000 // 10}", "gpus": gpus}


def _version(*candidates: str) -> str | None:
    """Return the version of the first of these programs that exists, or None if none does or it does not run."""
    program = next(filter(None, map(shutil.which, candidates)), None)
    try:
        answer = subprocess.check_output([program or "", "--version"], stderr=subprocess.STDOUT, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    text = answer.decode(errors="replace")
    found = re.search(r"release (\d+\.\d+)", text) or re.search(r"(?:^|\s)(\d+\.\d+)", text)
    return found[1] if found else "unknown"


def _toolkit() -> str | None:
    """Return the CUDA toolkit that both engines would choose."""
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or (nvcc and str(Path(nvcc).parents[1]))


def _survey() -> dict[str, Any]:
    toolkit, env = _toolkit(), os.environ
    in_wheels = [str(nvcc) for folder in _folders("nvidia") for nvcc in folder.glob("cu*/bin/nvcc")]
    return _driver() | {
        "torch_cuda": _torch_cuda(),
        "python": "{}.{}".format(*sys.version_info),
        "headers": Path(sysconfig.get_paths(scheme="posix_prefix")["include"], "Python.h").exists(),
        "c": _version(env["CC"]) if "CC" in env else _version("gcc", "clang"),
        # ninja gives this variable to a shell, so it may hold a launcher and the compiler.
        "cxx": _version(*env.get("CXX", "c++").split()[:1]),
        "ninja": _version("ninja"),
        "toolkit": toolkit,
        "nvcc": toolkit and _version(f"{toolkit}/bin/nvcc"),
        "wheel_nvcc": _version(*in_wheels),
        "cubins": bool(_folders("flashinfer_cubin")),
    }


if __name__ == "__main__":
    sys.path = [entry for entry in sys.path if entry]
    print("\nsurvey=" + json.dumps(_survey()))
