"""Fingerprint the hardware, system libraries and environment variables that can affect a run."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from difftest.environments import devices
from difftest.runner.store.fingerprint import Fingerprint, walk

_IRRELEVANT = re.compile(
    r"""
    _ | PWD | OLDPWD | SHLVL | TERM | COLORTERM | COLUMNS | LINES | NO_COLOR | LS_COLORS | PS1 | DISPLAY | WINDOWID
    | HOSTNAME | INVOCATION_ID | JOURNAL_STREAM | SYSTEMD_EXEC_PID | TMUX | TMUX_PANE | STY | TMPDIR
    | (SSH|XDG_SESSION|DBUS|TERM|VSCODE|GITHUB|ACTIONS|RUNNER|CI|GITLAB|BUILDKITE|CIRCLE|JENKINS|PYTEST)_\w+
    | BUILD_(ID|NUMBER|TAG|URL|DISPLAY_NAME) | (SLURM|RAY)_\w*(JOB_?ID|PID) | DIFFTEST_(STORE_\w+|JOBS|\w+_PYTHON)
    """,
    re.VERBOSE,
)
"""The variables that are ignored. All others count, since a plugin or a patch can read any of them.

The interpreter that a ``DIFFTEST_*_PYTHON`` variable names is fingerprinted separately.
"""
_PROCESSOR = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*$", re.MULTILINE)
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "nvcc", "ptxas", "hipcc")
"""The compilers that engines may use to build kernels at run time."""
_DRIVERS = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version", "/opt/rocm/.info/version")


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the relevant variables of a child process that gets `env` on top of this process's environment."""
    inherited = {name: value for name, value in os.environ.items() if not _IRRELEVANT.fullmatch(name)}
    return dict(sorted((inherited | dict(env)).items()))


def fingerprint(env: Mapping[str, str]) -> Fingerprint:
    found, environment = Fingerprint(), variables(env)
    gpus = devices.visible_gpus(env)
    found.add(environment, _system(), gpus, _gpu_models() if gpus else None)
    found.add_installed("/etc/ld.so.cache")  # rewritten whenever a system library is installed
    toolkits = [f"{environment[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH") if name in environment]
    for folders in (environment.get("PATH"), *toolkits, "/usr/local/cuda/bin"):
        for compiler in filter(None, (shutil.which(name, path=folders) for name in _COMPILERS)):
            found.add_installed(compiler)
    for folder in filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        for path in walk(folder, lambda subfolder: False):
            found.add_installed(path)
    return found


@cache
def _system() -> list[object]:
    described: list[object] = [platform.system(), platform.release(), platform.machine(), platform.libc_ver()]
    with contextlib.suppress(OSError):
        described += sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
    for file in _DRIVERS:
        with contextlib.suppress(OSError):
            described.append(Path(file).read_text())
    return described


@cache
def _gpu_models() -> str:
    query = ["nvidia-smi", "--query-gpu=uuid,name,driver_version,vbios_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60).decode()
    return ""
