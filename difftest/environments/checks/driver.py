"""Check NVIDIA's driver, and that it and the GPUs can run the CUDA that torch is built for."""

import re
import subprocess
from collections import Counter
from collections.abc import Mapping
from functools import cache

from difftest.environments import devices
from difftest.environments.checks.result import Check
from difftest.environments.checks.survey import UNKNOWN, Survey, numbers

_USE_CPU = 'To test on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
"""For each major release of CUDA. A driver also runs the later minor releases of its own."""
_OLDEST_CAPABILITY = {13: "7.5"}


def without_nvidia(env: Mapping[str, str]) -> Check:
    """Check a machine with no visible NVIDIA GPU. If a broken driver is the reason, the CPU must not be used."""
    if failure := devices.driver_failure(env):
        fix = f"Repair the driver: a reboot loads an updated one, and a container may need a restart. {_USE_CPU}"
        return Check("driver", "failed", failure, fix)
    if count := devices.gpu_count(env):
        return Check("driver", "ok", f"{count} AMD GPUs are visible. ROCm and its compilers are not checked.")
    return Check("driver", "ok", "No GPU is visible, so the engines run on the CPU route.")


def driver(found: Survey) -> Check:
    name = f"NVIDIA's driver {_release() or ''}".strip()
    if found.driver_error or not found.gpus:
        fix = (
            "In a container, pass --gpus all with the driver capability compute. Otherwise install the driver's "
            f"libcuda, and on a machine with NVSwitch start nvidia-fabricmanager. {_USE_CPU}"
        )
        return Check("driver", "failed", f"{name} cannot start CUDA: {found.driver_error or 'it has no GPU'}.", fix)
    kinds = (
        f"{count} x {gpu.name} (capability {gpu.capability}, {gpu.memory / 2**30:.0f} GiB)"
        for gpu, count in Counter(found.gpus).items()
    )
    return Check("driver", "ok", f"{name}, for CUDA {found.driver_cuda}; {', '.join(kinds)}.")


def cuda(found: Survey, engine: str, env: Mapping[str, str]) -> Check:
    if found.torch_cuda is None:
        detail = "Its torch is not built for CUDA, so it will not use the GPU."
        return Check("CUDA", "warning", detail, "If it should, install a CUDA build of torch.")
    if found.torch_cuda == UNKNOWN:
        return Check("CUDA", "ok", "Its CUDA release is checked once it is installed.")
    needed, built = numbers(found.torch_cuda)[0], f"Its torch is built for CUDA {found.torch_cuda}"
    supported = numbers(found.driver_cuda)[0] if found.driver_cuda else _supported_by_release()
    if supported and supported < needed:
        # With this variable, vLLM switches to the forward-compatibility libraries as it starts.
        forward = engine == "vllm" and env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")
        release = f"{_OLDEST_DRIVER[needed]} or later" if needed in _OLDEST_DRIVER else f"one for CUDA {needed}"
        fix = f"Update the driver to {release}, or use a build for CUDA {supported}. {_USE_CPU}"
        detail = f"{built}, and the driver supports only CUDA {found.driver_cuda or supported}."
        return Check("CUDA", "warning" if forward else "failed", detail, fix)
    oldest = _OLDEST_CAPABILITY.get(needed, "0")
    for gpu in (gpu for gpu in found.gpus if numbers(gpu.capability) < numbers(oldest)):
        detail = f"{built}, which needs compute capability {oldest}. The {gpu.name} has {gpu.capability}."
        return Check("CUDA", "failed", detail, f"Hide that GPU, or use a build for CUDA {needed - 1}. {_USE_CPU}")
    return Check("CUDA", "ok", f"{built}.")


@cache
def _release() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.check_output(query, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"\b\d{3,}\.[\d.]+", answer.decode(errors="replace"))
    return found[0] if found else None


def _supported_by_release() -> int | None:
    release = numbers(_release() or "0")[0]
    return max((major for major, oldest in _OLDEST_DRIVER.items() if release >= oldest), default=None)
