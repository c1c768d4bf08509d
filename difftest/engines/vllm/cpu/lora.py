"""LoRA on the CPU route. vLLM's own PyTorch kernels serve every layer but the experts."""

from typing import Any

from vllm.lora.layers import fused_moe
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

NAME = "LoRA matmuls (vLLM's PyTorch versions)"


class LoraMatmuls(PunicaWrapperCPU):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM builds this before it wraps any layer. It would wrap the experts even if no adapter changes them, and
        # that layer needs GPU kernels. Adapters for experts are refused before an engine starts.
        for layer in (fused_moe.FusedMoEWithLoRA, fused_moe.FusedMoE3DWithLoRA):
            layer.can_replace_layer = classmethod(lambda *unused, **more: False)
