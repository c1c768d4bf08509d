"""vLLM's general-plugin entry point, which every one of its processes calls."""

from difftest.engines.base import on_cpu_route


def register() -> None:
    if on_cpu_route():
        from difftest.engines.vllm import cpu

        cpu.install()
    from difftest.engines.vllm import hooks

    hooks.install()
