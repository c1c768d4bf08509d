"""An out-of-tree platform: tensors live on the CPU, yet `is_cpu()` is false, so no model asks for an AMX kernel."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class CpuRoutePlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_dispatch_key_name(self) -> str:
        return "triton"  # a fused operation runs its forward_triton if it has one, else its forward_native

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("STANDALONE", "EAGLE", "EAGLE3", "NEXTN")

    def is_pin_memory_available(self, device: Any = None) -> bool:
        return False
