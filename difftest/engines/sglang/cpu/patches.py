"""Apply all of the CPU route's in-memory patches to SGLang."""

import importlib

import torch

from difftest.cpu.kernels import wide_matmul
from difftest.cpu.patching import refusing_gpu_code

# Each forked engine would otherwise import these again. The registry imports every model file.
_PRELOADED = ("sglang.srt.entrypoints.engine", "sglang.srt.models.registry")


def install() -> None:
    from difftest.engines.sglang.cpu import attention, moe, quantised, recurrent

    # Model files bind some of the replaced functions at import, so they are imported last.
    for part in (wide_matmul, recurrent, attention, moe, quantised):
        part.install()
    for name in _PRELOADED:
        importlib.import_module(name)
    from sglang.srt.model_executor.model_runner import ModelRunner

    from difftest.engines.sglang.cpu import models

    models.install()
    # Some models make a side stream on any device, and use it only inside CUDA graphs.
    torch.cuda.Stream = torch.cpu.Stream  # type: ignore[assignment,misc]
    for name in ("__init__", "forward"):
        setattr(ModelRunner, name, refusing_gpu_code(getattr(ModelRunner, name)))
