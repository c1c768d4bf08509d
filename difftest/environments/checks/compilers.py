"""Check for the compilers with which vLLM and SGLang build their kernels at run time on a GPU."""

from collections.abc import Iterator

from difftest.environments.checks.result import Check
from difftest.environments.checks.survey import UNKNOWN, Survey, numbers

_TOOLKIT = "Set CUDA_HOME to a CUDA toolkit of the release that torch is built for."
_FIRST_WITH_CXX20, _FIRST_FOR_BLACKWELL = (12, 0), (12, 8)


def compilers(found: Survey, engine: str) -> list[Check]:
    """Return one check for each problem, or one that lists the versions."""
    # Only SGLang falls back on the nvcc in its wheels.
    nvcc = found.wheel_nvcc if engine == "sglang" and not found.toolkit else found.nvcc
    problems = [Check("compiler", "failed", *problem) for problem in _for_triton(found)]
    for detail, fix in _for_cuda_kernels(found, nvcc):
        if engine == "sglang":
            problems.append(Check("compiler", "failed", f"{detail} SGLang compiles kernels as it starts.", fix))
        elif not found.cubins:
            problems.append(Check("compiler", "warning", f"{detail} vLLM cannot use FlashInfer's kernels.", fix))
    versions = {"C": found.c, "C++": found.cxx, "nvcc": nvcc, "ninja": found.ninja}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version not in (None, UNKNOWN))
    return problems or [Check("compiler", "ok", f"{listed}.")]


def _for_triton(found: Survey) -> Iterator[tuple[str, str]]:
    if not found.c:
        yield "There is no working C compiler, which Triton needs.", "Install gcc, or set CC to a compiler."
    if not found.headers:
        yield "Python.h is missing, which Triton needs.", f"Install Python's headers (python{found.python}-dev)."


def _for_cuda_kernels(found: Survey, nvcc: str | None) -> Iterator[tuple[str, str]]:
    if not found.cxx:
        yield "There is no working C++ compiler.", "Install g++, or set CXX to a compiler."
    if not found.ninja:
        yield "There is no ninja.", 'Run "pip install ninja" in the engine\'s environment.'
    blackwell = any(numbers(gpu.capability) >= (10, 0) for gpu in found.gpus)
    oldest = _FIRST_FOR_BLACKWELL if blackwell else _FIRST_WITH_CXX20
    if not nvcc:
        yield f"{found.toolkit} has no working bin/nvcc." if found.toolkit else "There is no nvcc.", _TOOLKIT
    elif nvcc != UNKNOWN and numbers(nvcc) < oldest:
        yield f"nvcc is {nvcc}, and this GPU's kernels need {oldest[0]}.{oldest[1]} or later.", _TOOLKIT
