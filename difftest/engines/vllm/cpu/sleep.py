"""vLLM's sleep mode on a CPU: its own worker code, with a substitute for the CUDA allocator."""

from collections.abc import Collection
from typing import Any

from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

from difftest.cpu import sleep


class DiscardingBackend(SleepModeBackend):
    def __init__(self, model: Any) -> None:
        self._model = model

    def suspend(self, discardable: Collection[int] = ()) -> None:
        sleep.discard(p for p in self._model.parameters() if p.untyped_storage().data_ptr() in discardable)

    def resume(self, tags: list[str] | None = None) -> None:
        """Do nothing: the memory was never unmapped."""
