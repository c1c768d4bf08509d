"""Releasing SGLang's memory on a CPU: its own scheduler code, with a substitute for torch_memory_saver."""

from typing import Any

import torch
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

from difftest.cpu import sleep
from difftest.observe.wrapping import wrap


def install(model: torch.nn.Module) -> None:
    def pause(original: Any, adapter: Any, tag: str) -> None:
        sleep.discard(model.parameters() if tag == "weights" else ())

    wrap(type(TorchMemorySaverAdapter.create(enable=False)), "pause", pause)
    # With no argument, a CUDA build of torch answers with CUDA, which SGLang then synchronises.
    wrap(torch, "get_device_module", lambda original, device=None: original(device or "cpu"))
