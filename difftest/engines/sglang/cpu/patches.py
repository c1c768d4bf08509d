"""Apply all of the CPU route's in-memory patches to SGLang."""

import importlib.util
from functools import cache
from typing import Any

import torch

from difftest.cpu.kernels import upcast, wide_matmul
from difftest.cpu.patching import refusing_gpu_code
from difftest.observe.wrapping import wrap


def install() -> None:
    from difftest.engines.sglang.cpu import attention, collectives, moe, quantised, recurrent, sampler

    for part in (wide_matmul, recurrent, attention, collectives, moe, quantised, sampler):
        part.install()
    wrap(torch.nn.functional, "linear", upcast.linear)
    importlib.import_module("sglang.srt.entrypoints.engine")  # each forked engine would otherwise import it again
    from sglang.srt.model_executor.model_runner import ModelRunner

    from difftest.engines.sglang.cpu import lora, models

    models.install()
    lora.install()
    if importlib.util.find_spec("sglang.srt.layers.attention.dsa"):  # older releases have it under another name
        importlib.import_module(f"{__package__}.sparse").install()
    # Some models make a side stream on any device, and use it only inside CUDA graphs.
    torch.cuda.Stream = torch.cpu.Stream  # type: ignore[assignment,misc]
    wrap(ModelRunner, "__init__", _with_model_files)
    for name in ("__init__", "forward", "sample"):
        setattr(ModelRunner, name, refusing_gpu_code(getattr(ModelRunner, name)))


@cache
def import_model_files() -> None:
    """Import and patch the model files. This follows `install`, since they bind some of the replaced functions."""
    from difftest.engines.sglang.cpu import models

    importlib.import_module("sglang.srt.models.registry")  # it imports every model file
    models.patch_model_files()


def _with_model_files(original: Any, *args: Any, **kwargs: Any) -> Any:
    import_model_files()
    if getattr(kwargs.get("server_args"), "speculative_algorithm", None):
        importlib.import_module(f"{__package__}.speculation").install()
    return original(*args, **kwargs)
