"""Substitutes for GPU kernels, shared by the engines. See docs/cpu-route.md."""

import os
from collections.abc import Iterator
from typing import Any

# CUDA_VISIBLE_DEVICES must be empty, or vLLM turns Triton off because it finds no GPU driver.
COMMON_ENVIRONMENT = {"DIFFTEST_CPU_ROUTE": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def on_cpu_route() -> bool:
    return os.environ.get("DIFFTEST_CPU_ROUTE") == "1"


def all_modules(model: Any) -> Iterator[Any]:
    """Yield the model's modules, and the attention layers that a transformers backend keeps outside the module tree."""
    for module in model.modules():
        yield module
        yield from getattr(module, "attention_instances", {}).values()
