"""Let the Triton kernels for convolutions, Mamba and linear attention launch on a CPU."""

import contextlib
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk, chunk_intra, layernorm_gated
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.srt.layers.attention.mamba import causal_conv1d, mamba

from difftest.cpu.kernels import selective_scan
from difftest.cpu.patching import Overlay


def install() -> None:
    torch.cpu.device = lambda index: contextlib.nullcontext()  # type: ignore[attr-defined]
    layernorm_gated._get_sm_count = lambda device: 1
    # The launcher asserts that the dtype is not float32, although its kernels support float32.
    chunk.torch = Overlay(torch, float32=None)
    _bind_convolutions()
    _keep_float32_in_kda()
    with contextlib.suppress(ImportError):  # an older release has no Mamba of the first generation
        from sglang.srt.layers.attention.mamba import mamba1

        mamba1.selective_state_update = selective_scan.step


def _bind_convolutions() -> None:
    """Bind the convolution functions, which SGLang's Mamba mixer imports only on the platforms that it knows."""
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        setattr(mamba, name, getattr(causal_conv1d, name))
        setattr(mamba, f"{name}_triton", getattr(causal_conv1d_triton, name))


def _keep_float32_in_kda() -> None:
    """Stop KDA's prefill kernel from rounding float32 to bfloat16, which would swamp a float32 comparison."""
    kernel = chunk_intra.chunk_kda_fwd_kernel_inter_solve_fused
    launch = kernel.run

    def run(*args: Any, **kwargs: Any) -> Any:
        query = args[0] if args else kwargs["q"]
        with patch.object(chunk_intra, "tl", Overlay(tl, bfloat16=tl.float32) if query.dtype == torch.float32 else tl):
            return launch(*args, **kwargs)

    kernel.run = run
