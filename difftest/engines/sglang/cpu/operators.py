"""Register SGLang's custom operators for the CPU too, if they only launch Triton kernels."""

from functools import cache
from typing import Any

import torch

from difftest.observe.wrapping import wrap


@cache
def install() -> None:
    wrap(torch.library.Library, "impl", _also_on_cpu)


def _also_on_cpu(original: Any, library: Any, /, *args: Any, **kwargs: Any) -> None:
    original(library, *args, **kwargs)
    # SGLang registers them under this key on every platform that it does not know.
    if library.ns == "sglang" and args[2:] == ("PrivateUse1",) and _launches_triton(args[1]):
        original(library, *args[:2], "CPU")


def _launches_triton(function: Any) -> bool:
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    return any(type(function.__globals__.get(name)).__name__ == "InterpretedFunction" for name in names)
