"""Run SGLang's stock CUDA wheel on a CPU, as an out-of-tree platform. See docs/cpu-route.md."""

import os
from functools import cache
from typing import Any

from difftest.cpu import COMMON_ENVIRONMENT, on_cpu_route, triton_interpreter

ENVIRONMENT = COMMON_ENVIRONMENT | {
    "SGLANG_PLATFORM": "difftest_cpu",
    "TORCH_COMPILE_DISABLE": "1",  # some functions are compiled even in eager mode
    "SGLANG_ROPE_CACHE_FP32": "1",  # as on CUDA
    "SGLANG_OPT_USE_TILELANG_MHC_PRE": "0",  # hyper-connections then run in PyTorch
    "SGLANG_OPT_USE_TILELANG_MHC_POST": "0",
}


def platform_plugin() -> str | None:
    """Return the platform's class for SGLang's entry point, or None outside the CPU route."""
    if not on_cpu_route():
        return None
    triton_interpreter.install()  # SGLang asks for its platform before it imports a kernel
    from difftest.engines.sglang.cpu import operators

    operators.install()
    return f"{__name__}.platform:CpuRoutePlatform"


@cache
def install() -> None:
    """Import what a scheduler needs and apply every patch. No thread is started, so the caller may fork afterwards."""
    triton_interpreter.install()
    from difftest.engines.sglang.cpu import patches

    patches.install()


def engine_args(dtype: str, ranks: int) -> dict[str, Any]:
    """Return the engine arguments for the CPU route, and set the variables that the engine's processes inherit."""
    os.environ.update(variables(dtype, ranks))
    return {"device": "cpu", "attention_backend": "torch_native"}


def variables(dtype: str, ranks: int) -> dict[str, str]:
    """Return the CPU route's environment variables that depend on how the engine is started."""
    return {
        "SGLANG_MAMBA_CONV_DTYPE": dtype,  # otherwise bfloat16, whatever the model's dtype
        # SGLang requires a NUMA node or a list of cores for each rank, but binds only on its built-in CPU platform.
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * ranks),
    }
