"""Mixture of experts: PyTorch substitutes for the expert matmuls and the top-k kernels. vLLM's routers still run."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from vllm import _custom_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.platforms import current_platform

from difftest.cpu.kernels import experts
from difftest.cpu.kernels.quantised_experts import PLAIN, Format
from difftest.cpu.patching import Overlay
from difftest.errors import CouldNotTest


def install() -> None:
    CustomOp.register_oot(name="UnquantizedFusedMoEMethod")(ExpertMatmuls)
    _custom_ops.topk_softmax = partial(_top_k, partial(torch.softmax, dim=-1))
    _custom_ops.topk_sigmoid = partial(_top_k, torch.sigmoid)
    _allow_ungated_experts()


def _allow_ungated_experts() -> None:
    """Allow experts without a gate, which vLLM refuses on every platform whose kernels it does not know."""
    check = moe_config.FusedMoEConfig.__post_init__

    def check_as_on_cuda(self: Any) -> None:
        with patch.object(moe_config, "current_platform", Overlay(current_platform, is_cuda_alike=lambda: True)):
            check(self)

    moe_config.FusedMoEConfig.__post_init__ = check_as_on_cuda


class ExpertMatmuls(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def forward_native(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared_experts: Any
    ) -> torch.Tensor:
        """Run the routed experts. Shared experts are passed only so that a kernel may overlap them; vLLM runs them."""
        return run_experts(layer, self.moe, x, topk_weights, topk_ids, PLAIN)


def run_experts(
    layer: Any, config: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, stored: Format
) -> torch.Tensor:
    chosen = ids.long()
    if layer.expert_map is not None:
        chosen = torch.where(chosen >= 0, layer.expert_map[chosen], -1)
    biases = (layer.w13_bias, layer.w2_bias) if config.has_bias else (None, None)
    run = stored.experts(layer, _activation(layer, config), *biases, layer.apply_router_weight_on_input)
    return run(x, weights, chosen).to(x.dtype)


def _activation(layer: Any, config: Any) -> experts.Activation:
    def setting(name: str, default: float | None) -> Any:
        given = (getattr(layer, name, None), getattr(config, name, None))
        return next((value for value in given if value is not None), default)

    name, limit = layer.activation.value, setting("swiglu_limit", None)
    if name == "silu" and limit is not None:
        return partial(experts.swiglu_clamped_before, limit=limit)
    if name == "swigluoai":  # the kernel hardcodes these three values, whatever the checkpoint says
        return partial(experts.swiglu_clamped_before, limit=7.0, alpha=1.702, beta=1.0, interleaved=True)
    if name == "swigluoai_uninterleave" and limit is not None:
        alpha, beta = setting("swiglu_alpha", 1.0), setting("swiglu_beta", 0.0)
        return partial(experts.swiglu_clamped_before, limit=limit, alpha=alpha, beta=beta)
    if name == "swiglustep":
        return partial(experts.swiglu_clamped_after, limit=setting("swiglu_limit", 7.0))
    if name == "situ":
        return partial(experts.situ, gate_cap=config.activation_situ_beta, up_cap=config.activation_situ_linear_beta)
    if pointwise := experts.POINTWISE.get(name.removesuffix("_no_mul")):
        return pointwise if name.endswith("_no_mul") else partial(experts.gated, pointwise)
    raise CouldNotTest(f'difftest has no CPU version of the expert activation "{name}". Run this model on a GPU.')


def _top_k(
    score: Callable,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    """Substitute for the top-k kernels, with their signature. Padding rows are routed too, and dropped later."""
    scores = score(gating_output.float())
    weights, chosen = experts.choose(scores, topk_ids.shape[1], e_score_correction_bias, renormalize)
    topk_weights.copy_(weights * routed_scaling_factor)
    topk_ids.copy_(chosen)
