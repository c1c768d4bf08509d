"""Quantised linear layers. vLLM builds, shards and loads the parameters, and these kernels dequantise and multiply."""

from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.marlin import MarlinFP8ScaledMMLinearKernel
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.platforms.interface import PlatformEnum

from difftest.cpu.kernels import quantised


def install() -> None:
    linear.register_linear_kernel(IntegerMatmul, PlatformEnum.OOT, "mp")
    linear.register_linear_kernel(Fp8Matmul, PlatformEnum.OOT, "fp8")
    # register_linear_kernel does not reach these tables in every release.
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.OOT] = [Fp8Matmul]
    linear._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.OOT] = [Fp8Matmul]
    CompressedTensorsConfig._check_scheme_supported = staticmethod(_is_supported)
    choose = CompressedTensorsConfig._get_scheme_from_parts
    CompressedTensorsConfig._get_scheme_from_parts = lambda *args, **kwargs: _checked(choose(*args, **kwargs))


def _is_supported(min_capability: int, error: bool = True, match_exact: bool = False) -> bool:
    """Answer as a GPU without FP8 would, so that vLLM picks its weight-only scheme, which requantises no shards."""
    return not match_exact and min_capability < schemes.CompressedTensorsW8A8Fp8.get_min_capability()


def _checked(scheme: Any) -> Any:
    if not isinstance(scheme, schemes.CompressedTensorsWNA16 | schemes.CompressedTensorsW8A16Fp8):
        raise quantised.refusal(type(scheme).__name__)
    return scheme


class IntegerMatmul(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Leave the weights as loaded, and refuse any layout other than compressed-tensors'."""
        if self.w_q_name != "weight_packed":
            raise quantised.refusal(type(layer.quant_method).__name__)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        has_g_idx = getattr(self.config, "has_g_idx", False)
        weight = quantised.integer_weight(layer, self.config.weight_type.size_bits, self.config.zero_points, has_g_idx)
        return quantised.matmul(x, weight, bias)


class Fp8Matmul(MarlinFP8ScaledMMLinearKernel):
    """The FP8 substitute. It subclasses Marlin so that vLLM prepares the layer for a weight-only kernel."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Leave the weights as loaded."""

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        block = layer.weight_block_size
        stored = layer.weight.data if block else layer.weight.data.T  # vLLM transposes all but block weights
        scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        return quantised.matmul(x, quantised.from_fp8(stored, scale.data, layer.logical_widths, block), bias)
