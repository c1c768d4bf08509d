"""SGLang's general-plugin entry point, which every SGLang process calls."""

from difftest.engines.base import install_hooks
from difftest.errors import Unreadable


def register() -> Unreadable | None:
    return install_hooks(__package__)
