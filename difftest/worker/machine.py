"""A job that describes an engine's interpreter and machine, for a bug report."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Sequence

from difftest.cpu import on_cpu_route

_PACKAGES = ("transformers", "torch", "triton", "flashinfer-python")


def describe(imports: Sequence[str] = ()) -> dict[str, object]:
    """Return the versions and the GPUs, after importing the modules in `imports`."""
    for module in imports:
        importlib.import_module(module)
    import torch

    facts = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    facts |= {"Python": platform.python_version(), "platform": platform.platform()}
    facts["GPUs"] = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none"
    return {"facts": facts, "cpu_route": on_cpu_route()}
