"""vLLM's general-plugin entry point, which every vLLM process calls."""

from difftest.engines.base import install_hooks
from difftest.engines.vllm import parallel
from difftest.errors import Unreadable


def register() -> Unreadable | None:
    unreadable = install_hooks(__package__)
    parallel.stay_on_loopback()
    return unreadable
