"""Undo the changes that SGLang makes to a model because of the CPU device or the attention backend's name."""

import sys
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.layernorm import Gemma4RMSNorm
from sglang.srt.model_executor import model_runner
from sglang.srt.runtime_context import attention_backends

from difftest.cpu.kernels.experts import swiglu_clamped_before
from difftest.cpu.kernels.sparse import require_all_selected
from difftest.cpu.patching import Overlay, drop_assertions
from difftest.engines.sglang.cpu.attention import PagedAttention
from difftest.errors import CouldNotTest
from difftest.observe.wrapping import wrap


def install() -> None:
    register_resolution_hook("handle_model_specific_adjustments")(_report_as_flash_attention)
    # On the CPU device SGLang pads heads and widths to fit the ranks, and fails on models without attention.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *args, **kwargs: model_config
    Gemma4RMSNorm.forward_native = _always_weighted_norm


def patch_model_files() -> None:
    """Patch the model files that SGLang has imported. It skips any that fail to import."""
    if gemma4 := sys.modules.get("sglang.srt.models.gemma4_mm"):
        _refuse_causal_images(gemma4.Gemma4ForConditionalGeneration)
    if dbrx := sys.modules.get("sglang.srt.models.dbrx"):  # it allocates its experts on "cuda", whatever the device
        vars(dbrx)["torch"] = Overlay(torch, empty=lambda *size, device=None, **more: torch.empty(*size, **more))
    if qwen := sys.modules.get("sglang.srt.models.qwen4_exp"):
        qwen.Qwen4ExpAttentionDecoderLayer._compute_qsa_topk_indices = _select_all
        vars(import_module("sglang.srt.layers.attention.qwen_sparse_attn_backend"))["QwenSparseAttnBackend"] = (
            PagedAttention
        )
    if "sglang.srt.models.minimax_m3" in sys.modules:
        vars(import_module("sglang.srt.layers.attention.minimax_sparse"))["build_minimax_attn_backend"] = _if_all_dense
        wrap(import_module("sglang.srt.mem_cache.kv_cache_configurator"), "reject_out_of_tree_path", _minimax_pool_only)
    if deepseek := sys.modules.get("sglang.srt.models.deepseek_v2"):  # the kernel is compiled on its first use
        vars(deepseek)["silu_and_mul_clamp"] = lambda x, out, limit: out.copy_(swiglu_clamped_before(x, limit))
    if muse := sys.modules.get("sglang.srt.models.muse_spark"):
        vars(muse)["bf16_gemm_dispatch"] = torch.nn.functional.linear
    if gate := sys.modules.get("sglang.kernels.ops.layernorm.muse_spark_norm_gate"):  # its launcher asks for the GPU
        gate.FusedRMSNormGate.forward_triton = gate.FusedRMSNormGate.forward_native
    for name in ("rms_sumsq_serial", "rms_apply_serial"):  # they launch Triton kernels, but assert a CUDA tensor
        if launcher := getattr(sys.modules.get("sglang.srt.models.minimax_m2"), name, None):
            drop_assertions(launcher)


def _if_all_dense(runner: Any, dense: Any) -> Any:
    if any(runner.model_config.hf_text_config.sparse_attention_config["sparse_attention_freq"]):
        raise CouldNotTest("difftest's CPU route has no substitute for MiniMax's sparse layers. Run it on a GPU.")
    return dense


def _minimax_pool_only(original: Any, platform: Any, *, subsystem: str) -> None:
    """Let SGLang build MiniMax's cache, which is plain tensors. The others that it refuses here need a GPU."""
    if "MiniMax" not in subsystem:
        try:
            original(platform, subsystem=subsystem)
        except NotImplementedError:
            raise CouldNotTest(f"difftest's CPU route lacks {subsystem}. Run it on a GPU.") from None


def _select_all(layer: Any, hidden_states: Any, positions: torch.Tensor, batch: Any) -> None:
    require_all_selected(int(batch.seq_lens.max()), layer.config.indexer_budget, "indexer_budget")


def _always_weighted_norm(self: Any, x: Any) -> Any:
    """Apply the weight even in an unscaled norm, as the GPU kernel does.

    The PyTorch fallback skips that weight, but the router keeps its scale there.
    """
    shift = self.scale_shift if self.with_scale else 0.0
    return (self._norm(x.float()) * (self.weight.float() + shift)).type_as(x)


def _report_as_flash_attention(server_args: Any, adjust: Any) -> None:
    """Report torch_native as "fa3" while SGLang adjusts its arguments for the model.

    Families with sinks or windows accept only the backends that support them. difftest's backend does, although
    upstream's torch_native does not.
    """
    resolve = model_hook.resolved_view

    def view(arguments: Any) -> Any:
        resolved = resolve(arguments)
        return Overlay(resolved, attention_backend="fa3") if resolved.attention_backend == "torch_native" else resolved

    with patch.object(model_hook, "resolved_view", view):
        adjust(server_args)


def _refuse_causal_images(model_class: Any) -> None:
    """Refuse Gemma 4's images on torch_native. Only Triton, its default on a GPU, applies the image masks."""
    prepare = model_class.prepare_attn_masks

    def prepare_or_refuse(*args: Any, **kwargs: Any) -> Any:
        if attention_backends()[0] == "torch_native":
            raise CouldNotTest(
                "This model's images need SGLang's Triton backend: set args: {attention_backend: triton}."
            )
        return prepare(*args, **kwargs)

    model_class.prepare_attn_masks = prepare_or_refuse
