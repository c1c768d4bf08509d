"""Run vLLM's stock CUDA wheel on a CPU, as an out-of-tree platform. See docs/cpu-route.md."""

import os
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

ENVIRONMENT = {
    "DIFFTEST_CPU_ROUTE": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # unless this is empty, vLLM turns Triton off for want of a driver
    "TORCHDYNAMO_DISABLE": "1",  # some functions are compiled even in eager mode
}


def platform_plugin() -> str | None:
    """Return the platform's class for vLLM's entry point, or None outside the CPU route."""
    if os.environ.get("DIFFTEST_CPU_ROUTE") != "1":
        return None
    from difftest.cpu import triton_interpreter

    triton_interpreter.install()  # vLLM asks for its platform before it imports a kernel
    return f"{__name__}.platform.CpuRoutePlatform"


@cache
def install() -> None:
    """Import what a worker needs and apply every patch. No thread is started, so the caller may fork afterwards."""
    from difftest.cpu import triton_interpreter

    triton_interpreter.install()
    from difftest.engines.vllm.cpu import patches

    patches.install()


def engine_args(dtype: str, tensor_parallel: int) -> dict[str, Any]:
    """The platform makes every choice that this route needs."""
    return {}


def substitutes(model: "torch.nn.Module") -> list[str]:
    """What difftest computes in place of a GPU kernel for this model."""
    from difftest.engines.vllm.cpu import inventory

    return inventory.substitutes(model)


def blind_spots(model: "torch.nn.Module") -> dict[str, str]:
    """Modules whose output this route gets wrong. There are none: what a substitute cannot do, it refuses."""
    return {}
