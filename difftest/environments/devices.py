"""Find the visible GPUs without torch, lock them for one engine at a time, and measure free memory."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from difftest.environments.cache import locked

DEVICE_FILES = Path("/dev")
AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_NO_DEVICES = 6
"""nvidia-smi's exit code if the driver works and this process was given no GPU."""


class _Listing(NamedTuple):
    gpus: list[str]
    """The physical GPUs, in index order."""
    partitions: list[str]
    failure: str | None = None


def gpu_count(env: Mapping[str, str] | None = None) -> int:
    """Count the NVIDIA or AMD GPUs visible to this process, or to a child that also gets the variables in `env`."""
    return len(visible_gpus(env or {}))


def uses_nvidia(env: Mapping[str, str]) -> bool:
    return bool(_nvidia_gpus().gpus and visible_gpus(env))


def driver_failure(env: Mapping[str, str]) -> str | None:
    """Return how nvidia-smi failed, if it did. That does not count if `env` hides the GPUs, or they are AMD's."""
    hidden = {**os.environ, **env}.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return None if hidden or _amd_gpus() else _nvidia_gpus().failure


def free_memory() -> int:
    """Return the available host memory in bytes, capped by the container's limit, which psutil does not see."""
    free = int(psutil.virtual_memory().available)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


@contextmanager
def hold_gpus(env: Mapping[str, str], progress: Callable[[str], None]) -> Iterator[None]:
    """Lock every GPU that is visible under `env`, waiting for any of this user's runs that holds one."""
    with ExitStack() as held:
        # A fixed lock order prevents deadlock between two runs.
        for gpu in sorted(visible_gpus(env)):
            held.enter_context(locked(gpu, f"Waiting for {gpu}, which another engine holds", progress))
        yield


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Return the visible GPUs by canonical name, whether the variables give indices or UUIDs."""
    env = {**os.environ, **env}
    cuda = env.get("CUDA_VISIBLE_DEVICES")
    gpus, partitions, _ = _nvidia_gpus()
    if gpus:
        return _select(gpus, cuda, partitions)
    return _select(_select(_amd_gpus(), env.get("ROCR_VISIBLE_DEVICES")), env.get("HIP_VISIBLE_DEVICES", cuda))


def _select(gpus: Sequence[str], wanted: str | None, partitions: Sequence[str] = ()) -> list[str]:
    """Parse a device list as the drivers do: indices or unique UUID prefixes, up to the first invalid entry."""
    if wanted is None:
        return list(gpus)
    selected: list[str] = []
    for entry in (part.strip() for part in wanted.split(",")):
        if entry.isdecimal():
            matches = list(gpus[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in (*gpus, *partitions) if entry and gpu.startswith(entry)]
        if len(matches) != 1 or matches[0] in selected:
            break
        selected += matches
    return selected


@cache
def _nvidia_gpus() -> _Listing:
    try:
        answer = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=60
        )
    except subprocess.TimeoutExpired as error:
        return _Listing([], [], f"nvidia-smi did not answer in {error.timeout:.0f} s.")
    except OSError:
        # A container may have the driver but no nvidia-smi.
        numbers = sorted(int(node.name[6:]) for node in DEVICE_FILES.glob("nvidia*") if node.name[6:].isdecimal())
        return _Listing([f"GPU-{number}" for number in numbers], [])
    gpus, partitions = (re.findall(rf"UUID: ({kind}-[\w/-]+)", answer.stdout) for kind in ("GPU", "MIG"))
    if answer.returncode in (0, _NO_DEVICES):
        return _Listing(gpus, partitions)
    lines = (line.strip() for line in f"{answer.stdout}\n{answer.stderr}".splitlines() if "UUID: " not in line)
    reason = next(filter(None, lines), "no message").rstrip(".")
    return _Listing(gpus, partitions, f"nvidia-smi failed with exit code {answer.returncode}: {reason}.")


def _amd_gpus() -> list[str]:
    if not os.access(DEVICE_FILES / "kfd", os.R_OK | os.W_OK):
        return []
    nodes = sorted(AMD_TOPOLOGY.glob("[0-9]*"), key=lambda node: int(node.name))
    return [gpu for node in nodes if (gpu := _amd_gpu(node))]


def _amd_gpu(node: Path) -> str | None:
    try:
        properties = dict(re.findall(r"^(\w+) (\d+)$", (node / "properties").read_text(), re.MULTILINE))
    except OSError:
        return None
    # CPUs are nodes too, and a container lists the host's GPUs whether or not it was given them.
    render = DEVICE_FILES / "dri" / f"renderD{properties.get('drm_render_minor')}"
    if not int(properties.get("simd_count", 0)) or not render.exists():
        return None
    unique = int(properties.get("unique_id", 0))
    return f"GPU-{unique:016x}" if unique else f"GPU-{render.name}"
