"""Apply all of the CPU route's in-memory patches to vLLM."""

import contextlib
import importlib
import sys

import torch

from difftest.cpu.kernels import upcast, wide_matmul
from difftest.observe.wrapping import wrap

# Each forked engine would otherwise import these again.
_PRELOADED = (
    "compressed_tensors",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu.model_runner",
    "difftest.engines.vllm.cpu.worker",
)
_KERNELS_OF_EVERY_STEP = ("block_table", "buffer_utils", "input_batch", "sample.gumbel", "sample.logprob")
"""The modules whose kernels Triton's interpreter would parse again in each forked engine."""


def install() -> None:
    # vLLM's CPU stubs for streams, events and pinned memory must come first: the runner binds them at import.
    importlib.import_module("vllm.v1.worker.cpu.shm")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.device_index = lambda index: contextlib.nullcontext()  # type: ignore[assignment,misc,return-value]
    from difftest.engines.vllm.cpu import (
        attention,
        mla,
        models,
        moe,
        operators,
        parallel,
        quantised,
        quantised_moe,
        recurrent,
        sampler,
        sparse,
    )

    for part in (
        wide_matmul,
        recurrent,
        attention,
        mla,
        moe,
        parallel,
        quantised,
        quantised_moe,
        sampler,
        sparse,
        operators,
        models,
    ):
        part.install()
    wrap(torch.nn.functional, "linear", upcast.linear)
    for name in _PRELOADED:
        importlib.import_module(name)
    for module in filter(None, (sys.modules.get(f"vllm.v1.worker.gpu.{name}") for name in _KERNELS_OF_EVERY_STEP)):
        for kernel in [value for value in vars(module).values() if type(value).__name__ == "InterpretedFunction"]:
            kernel.rewrite()
