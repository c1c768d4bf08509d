"""Mixture of experts in PyTorch, as a substitute for the Triton runner that unquantised experts use on CUDA.

SGLang's PyTorch fallback drops the routed scale, and supports fewer activations than the runner.
"""

import ast
import inspect
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from torch.nn.modules.module import register_module_module_registration_hook

from difftest.cpu.kernels import experts
from difftest.cpu.kernels.quantised_experts import PLAIN, Format
from difftest.errors import CouldNotTest
from difftest.observe.wrapping import wrap


def install() -> None:
    UnquantizedFusedMoEMethod.forward_native = _run_experts
    register_module_module_registration_hook(_mark_scaled_by_block)
    wrap(topk, "fused_topk_native", _with_flat_bias)
    fused_moe.fused_experts = _fused_experts
    route = TopK.forward_native

    def route_in_float32(self: Any, hidden_states: Any, router_logits: Any, **options: Any) -> Any:
        """Upcast the logits as the GPU kernels do. Scores rounded to 16 bits would tie and choose other experts."""
        is_fused = self.topk_config.custom_routing_function is None
        return route(self, hidden_states, router_logits.float() if is_fused else router_logits, **options)

    TopK.forward_native = route_in_float32


def _with_flat_bias(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Take a correction bias of shape [1, experts], as the GPU kernel does."""
    bias = kwargs.get("correction_bias")
    return original(*args, **kwargs | ({} if bias is None else {"correction_bias": bias.flatten()}))


def _fused_experts(
    hidden_states: Any,
    w1: Any,
    w2: Any,
    topk_output: Any,
    moe_runner_config: Any,
    b1: Any = None,
    b2: Any = None,
    **more: Any,
) -> torch.Tensor:
    """Substitute for the Triton runner, for a model that holds its experts itself and calls the runner directly."""
    if any(value is not None and value is not False for value in more.values()):
        raise CouldNotTest("difftest has no CPU version of this model's quantised experts. Run it on a GPU.")
    layer = SimpleNamespace(w13_weight=w1, w2_weight=w2, w13_weight_bias=b1, w2_weight_bias=b2)
    dispatched = SimpleNamespace(hidden_states=hidden_states, topk_output=topk_output)
    output = run_experts(layer, moe_runner_config, dispatched, PLAIN).hidden_states
    return hidden_states.copy_(output) if moe_runner_config.inplace else output


def _run_experts(self: Any, layer: Any, dispatch_output: Any) -> Any:
    return run_experts(layer, self.moe_runner_config, dispatch_output, PLAIN)


def run_experts(layer: Any, config: Any, dispatch_output: Any, stored: Format) -> Any:
    x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
    if config.no_combine:
        raise CouldNotTest("difftest has no CPU version of experts with uncombined outputs. Run this model on a GPU.")
    run = stored.experts(
        layer,
        _activation(config),
        getattr(layer, "w13_weight_bias", None),
        getattr(layer, "w2_weight_bias", None),
        config.apply_router_weight_on_input,
    )
    output = run(x, routing.topk_weights, routing.topk_ids)
    if config.routed_scaling_factor is not None and not getattr(layer, "scaled_by_its_block", False):
        output *= config.routed_scaling_factor
    return StandardCombineInput(hidden_states=output.to(x.dtype))


def _activation(config: Any) -> experts.Activation:
    name, alpha, limit = config.activation.removesuffix("_rounded"), config.gemm1_alpha, config.gemm1_clamp_limit
    if not config.is_gated:
        if name == "relu2":
            return lambda x: experts.POINTWISE[name](experts.soft_capped(x, limit))
        if name in ("silu", "gelu"):
            return experts.POINTWISE[name]
    elif name == "silu":
        return _swiglu(config)
    elif name == "situ":
        return partial(experts.situ, gate_cap=4.0 if alpha is None else alpha, up_cap=limit)
    elif name in ("gelu", "gelu_tanh") and alpha is None and limit is None:
        return partial(experts.gated, experts.POINTWISE[name])
    raise CouldNotTest(f'difftest has no CPU version of the expert activation "{name}". Run this model on a GPU.')


def _swiglu(config: Any) -> experts.Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if alpha is not None:
        interleaved = config.gate_up_interleaved
        return partial(experts.swiglu_clamped_before, limit=limit, alpha=alpha, beta=1.0, interleaved=interleaved)
    if limit is not None:
        return partial(experts.swiglu_clamped_after, limit=limit)
    if config.swiglu_limit is not None:
        return partial(experts.swiglu_clamped_before, limit=config.swiglu_limit)
    return partial(experts.gated, experts.POINTWISE["silu"])


def _mark_scaled_by_block(block: torch.nn.Module, name: str, child: Any) -> None:
    if isinstance(child, FusedMoE):
        child.scaled_by_its_block = any(map(_scales_off_cuda, type(block).__mro__))


@cache
def _scales_off_cuda(block: type) -> bool:
    """Return whether a block's class applies the routed scale itself when it is not on CUDA.

    Some blocks leave the scale to the kernel only on CUDA. No attribute says which do, and scaling twice would be a
    false alarm, so this searches the class's source for that branch.
    """
    if not block.__module__.startswith("sglang."):
        return False
    return any(
        "not _is_cuda" in ast.unparse(node.test) and "routed_scaling_factor" in ast.unparse(node.body[0])
        for node in ast.walk(ast.parse(inspect.getsource(block)))
        if isinstance(node, ast.If)
    )
