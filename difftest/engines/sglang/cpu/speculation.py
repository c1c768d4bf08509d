"""Let SGLang's speculative decoding run on a CPU. Where it has a Triton kernel for another device, that is used."""

import importlib
from functools import cache
from typing import Any
from unittest.mock import patch

import torch

from difftest.cpu.patching import refusing_gpu_code
from difftest.engines.sglang.cpu import attention, sampler
from difftest.observe.wrapping import private_api, wrap

_KERNELS, _WORKERS = "sglang.kernels.ops", "sglang.srt.speculative"


@cache
def install() -> None:
    """Apply the patches. Only a scheduler that speculates calls this, so that no other pays for the imports."""
    with private_api("speculative decoding", "sglang"):
        _choose_triton_kernels()
        _allow_state_commit()
        from sglang.srt.speculative import draft_utils, eagle_worker_v2, ngram_worker

        wrap(draft_utils.DraftBackendFactory, "_create_backend", _create_backend)
        for worker in (eagle_worker_v2.EAGLEWorkerV2, ngram_worker.NGRAMWorker):
            worker.forward_batch_generation = refusing_gpu_code(worker.forward_batch_generation)
    # Models wait for the device after they have shared their embeddings with a drafter.
    torch.cuda.synchronize = lambda device=None: None


def _choose_triton_kernels() -> None:
    with patch("sglang.srt.utils.is_xpu", lambda: True):  # otherwise it imports a CUDA kernel
        importlib.import_module(f"{_KERNELS}.speculative.reconstruct_tree")
    for name in ("spec_tree", "cache_locs"):
        vars(importlib.import_module(f"{_KERNELS}.speculative.{name}"))["_is_xpu"] = True
    from sglang.kernels.ops.sampling import murmur_hash, renorm_triton
    from sglang.kernels.ops.speculative.target_only_sampling import tree_speculative_sampling_target_only_triton
    from sglang.srt.speculative import eagle_utils

    eagle_utils.tree_speculative_sampling_target_only = tree_speculative_sampling_target_only_triton
    eagle_utils.top_k_renorm_prob = renorm_triton.top_k_renorm_probs_triton
    eagle_utils.top_p_renorm_prob = renorm_triton.top_p_renorm_probs_triton
    renorm_triton._prepare_probs = lambda probs: probs.float().contiguous()  # it also requires CUDA
    murmur_hash.murmur_hash32 = sampler.hashes


class _OnDevice(torch.Tensor):
    """A tensor that passes a launcher's check for an accelerator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_xpu = True


def _allow_state_commit() -> None:
    from sglang.kernels.ops.mamba import mamba_state_scatter_triton
    from sglang.srt.layers.attention import hybrid_linear_attn_backend

    def scatter(original: Any, dst: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(dst.as_subclass(_OnDevice), *args, **kwargs)

    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        wrap(mamba_state_scatter_triton, name, scatter)
        setattr(hybrid_linear_attn_backend, name, getattr(mamba_state_scatter_triton, name))


def _create_backend(original: Any, factory: Any, name: str, backends: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    def create() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        if kwargs.get("stamps_children"):
            return "torch_native", _DraftSteps(runner, factory.speculative_num_steps)
        return "torch_native", attention.PagedAttention(runner)

    return original(factory, name, backends | {"torch_native": create}, *args, **kwargs)


class _DraftSteps:
    """The drafter's attention while it proposes: one backend for each step after the first."""

    def __init__(self, runner: Any, steps: int) -> None:
        written: dict[int, torch.Tensor] = {}
        self.attn_backends = [_DraftStep(runner, step, written) for step in range(steps - 1)]

    def init_forward_metadata(self, batch: Any) -> None:
        """Do nothing: each step reads its slots from the batch."""


class _DraftStep(attention.PagedAttention):
    """One step of drafting. Each branch attends to its request's committed tokens, and to its own earlier steps."""

    def __init__(self, runner: Any, step: int, written: dict[int, torch.Tensor]) -> None:
        super().__init__(runner)
        self._step, self._written = step, written

    def forward_decode(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, *args: Any, **more: Any
    ) -> Any:
        self.init_forward_metadata(forward_batch)
        self._written[self._step] = forward_batch.out_cache_loc
        return super().forward_decode(q, k, v, layer, forward_batch, *args, **more)

    def slots(self, layer: Any, batch: Any) -> list[torch.Tensor]:
        committed = super().slots(layer, batch)
        own = torch.stack([self._written[step] for step in range(self._step + 1)], 1)  # [branches, steps]
        branches = len(own) // len(committed)
        return [torch.cat([committed[row // branches], slots]) for row, slots in enumerate(own)]
