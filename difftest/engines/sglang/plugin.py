"""SGLang's general-plugin entry point, which every SGLang process calls."""

from functools import cache

from difftest.engines.base import on_cpu_route
from difftest.errors import Unreadable


@cache
def register() -> Unreadable | None:
    """Returns why the hooks could not be installed, if so. A run as served can do without them."""
    if on_cpu_route():
        from difftest.engines.sglang import cpu

        cpu.install()
    from difftest.engines.sglang import hooks

    try:
        hooks.install()
    except Unreadable as error:
        return error
    return None
