"""Quantised linear layers.

vLLM picks the scheme as on a recent GPU, builds, shards and loads the parameters, merges a fused layer's scales and
quantises FP8 activations. The kernels here stand in for the matmul, and for the repacking that only it needs.
"""

from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.marlin import MarlinMxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.marlin import MarlinNvFp4LinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassInt8ScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.marlin import MarlinFP8ScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import FP8ScaledMMLinearKernel
from vllm.model_executor.layers.quantization import auto_awq, fp8
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.online import fp8 as online_fp8
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from difftest.checkpoint.rounding import rounded
from difftest.cpu.kernels import quantised
from difftest.cpu.patching import Overlay
from difftest.observe.quantised import NVFP4
from difftest.trace.rounding import Rounding

_SCHEMES = (
    schemes.CompressedTensorsWNA16,
    schemes.CompressedTensorsW8A16Fp8,
    schemes.CompressedTensorsW8A8Fp8,
    schemes.CompressedTensorsW8A8Int8,
    schemes.CompressedTensorsW4A4Fp4,
    schemes.CompressedTensorsW4A4Mxfp4,
)
_OPERATORS = torch.library.Library("_C", "FRAGMENT")


def install() -> None:
    kernels = {"mp": IntegerMatmul, "fp8": Fp8Matmul, "int8": Int8Matmul, "nvfp4": Nvfp4Matmul, "mxfp4": Mxfp4Matmul}
    for kind, kernel in kernels.items():
        linear.register_linear_kernel(kernel, PlatformEnum.OOT, kind)
    # register_linear_kernel does not reach these in every release.
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.OOT] = [Fp8BlockMatmul]
    linear._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.OOT] = [Fp8WeightMatmul]
    linear.MarlinNvFp4LinearKernel = Nvfp4WeightMatmul
    _choose_as_on_a_gpu()
    _define_fp8_operators()
    choose = CompressedTensorsConfig._get_scheme_from_parts
    CompressedTensorsConfig._get_scheme_from_parts = lambda *args, **kwargs: _checked(choose(*args, **kwargs))
    auto_awq.AutoAWQLinearMethod.apply = _awq_matmul


def _choose_as_on_a_gpu() -> None:
    CompressedTensorsConfig._check_scheme_supported = staticmethod(_is_supported)
    fp8.cutlass_fp8_supported = lambda: True
    online_fp8.Fp8PerTensorOnlineLinearMethod.activation_quant_key = kFp8DynamicTokenSym
    marlin_utils.current_platform = Overlay(current_platform, get_device_capability=lambda: DeviceCapability(9, 0))
    auto_awq.current_platform = Overlay(current_platform, is_cuda=lambda: True)


def _is_supported(min_capability: int, error: bool = True, match_exact: bool = False) -> bool:
    return not match_exact


def _checked(scheme: Any) -> Any:
    if type(scheme) not in _SCHEMES:
        raise quantised.refusal(type(scheme).__name__)
    return scheme


def _define_fp8_operators() -> None:
    """Define the compiled operators with which vLLM quantises weights as it loads them."""

    def static(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: Any = None) -> None:
        out[: len(x)] = quantised.to_fp8(x, Rounding("e4m3"), scale.reshape(-1, 1))[0]

    def dynamic(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
        out[: len(x)], scale[:] = quantised.to_fp8(x, Rounding("e4m3"))

    for signature, kernel in {
        "static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor scale, int[]? group_shape=None)": static,
        "dynamic_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor(b!) scale)": dynamic,
    }.items():
        _OPERATORS.impl(_OPERATORS.define(f"{signature} -> ()"), kernel, "CPU")


def _awq_matmul(self: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Stand in for the kernel that vLLM uses where Marlin does not take a layer's shape."""
    return quantised.matmul(x, quantised.from_awq(layer.qweight.data, layer.scales.data, layer.qzeros.data), bias)


class _Supported:
    """A mixin for a kernel that runs anywhere."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None


class _AsLoaded(_Supported):
    def process_weights_after_loading(self, layer: Any) -> None:
        """Leave the weights as they are."""


class IntegerMatmul(_AsLoaded, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        bits, has_g_idx = self.config.weight_type.size_bits, getattr(self.config, "has_g_idx", False)
        if self.w_q_name == "weight_packed":
            return quantised.matmul(x, quantised.integer_weight(layer, bits, self.config.zero_points, has_g_idx), bias)
        # GPTQ, or AWQ once vLLM has converted it to GPTQ's order.
        zero_point, groups = layer.qzeros.data if self.config.zero_points else None, layer.g_idx if has_g_idx else None
        weight = quantised.from_packed_integers(layer.qweight.data.T, layer.scales.data.T, bits, zero_point, groups)
        return quantised.matmul(x, weight, bias)


class Fp8Matmul(_Supported, FP8ScaledMMLinearKernel):
    def apply_scaled_mm(
        self, *, A: Any, B: Any, out_dtype: torch.dtype, As: Any, Bs: Any, bias: Any, output_shape: list[int]
    ) -> torch.Tensor:
        weight = B.data.T.float() * Bs.data.float().reshape(-1, 1)
        return quantised.scaled_matmul(A.float() * As.reshape(-1, 1), weight, bias, out_dtype).view(output_shape)


class Fp8BlockMatmul(_Supported, Fp8BlockScaledMMLinearKernel):
    def apply_block_scaled_mm(self, A: Any, B: Any, As: Any, Bs: Any) -> torch.Tensor:
        x = quantised.from_fp8(A, As, (), (1, self.quant_fp8.group_size))
        weight = quantised.from_fp8(B.data, Bs.data, (), self.weight_group_shape)
        return quantised.scaled_matmul(x, weight, None, self.config.out_dtype)


class Fp8WeightMatmul(_AsLoaded, MarlinFP8ScaledMMLinearKernel):
    """Weight-only FP8. It subclasses Marlin so that vLLM prepares the layer for a weight-only kernel."""

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        block = layer.weight_block_size
        stored = layer.weight.data if block else layer.weight.data.T  # vLLM transposes all but block weights
        scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        return quantised.matmul(x, quantised.from_fp8(stored, scale.data, layer.logical_widths, block), bias)


class Int8Matmul(_Supported, CutlassInt8ScaledMMLinearKernel):
    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        codes, weight_scale, scale, zero_point, _ = self._get_layer_params(layer)
        inputs = rounded(x, Rounding("int8", 1, symmetric=self.config.input_symmetric), scale, zero_point)
        return quantised.scaled_matmul(inputs, codes.data.T.float() * weight_scale.reshape(-1, 1), bias, x.dtype)


class Mxfp4Matmul(_AsLoaded, MarlinMxFp4LinearKernel):
    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return quantised.matmul(x, quantised.from_fp4(layer.weight.data, layer.weight_scale.data), bias)


class Nvfp4WeightMatmul(_AsLoaded, MarlinNvFp4LinearKernel):
    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weight = quantised.from_fp4(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)
        return quantised.matmul(x, weight, bias)


class Nvfp4Matmul(_AsLoaded, MarlinNvFp4LinearKernel):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return activation_quant_key

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Multiply as the Blackwell kernels do, which take the product of the two global scales as `alpha`."""
        inverse, weight = layer.input_global_scale_inv.data, layer.weight.data
        inputs = rounded(x.float() * inverse, NVFP4, 1.0) * layer.alpha.data
        return quantised.scaled_matmul(inputs, quantised.from_fp4(weight, layer.weight_scale.data), bias, x.dtype)
