"""Run vLLM's stock CUDA wheel on a CPU, as an out-of-tree platform. See docs/cpu-route.md."""

from functools import cache

from difftest.cpu import COMMON_ENVIRONMENT, on_cpu_route, triton_interpreter

ENVIRONMENT = COMMON_ENVIRONMENT | {
    "TORCHDYNAMO_DISABLE": "1",  # some functions are compiled even in eager mode
    # vLLM checks whether its CUDA kernel for verify steps fits the model only on a GPU, and assumes so elsewhere.
    "VLLM_GDN_DECODE_KERNEL": "triton",
}


def platform_plugin() -> str | None:
    """Return the platform's class for vLLM's entry point, or None outside the CPU route."""
    if not on_cpu_route():
        return None
    triton_interpreter.install()  # vLLM asks for its platform before it imports a kernel
    return f"{__name__}.platform.CpuRoutePlatform"


@cache
def install() -> None:
    """Import what a worker needs and apply every patch. No thread is started, so the caller may fork afterwards."""
    triton_interpreter.install()
    from difftest.engines.vllm.cpu import patches

    patches.install()
