"""SGLang's general-plugin entry point, which every one of its processes calls."""

from difftest.engines.base import on_cpu_route


def register() -> None:
    if on_cpu_route():
        from difftest.engines.sglang import cpu

        cpu.install()
    from difftest.engines.sglang import hooks

    hooks.install()
