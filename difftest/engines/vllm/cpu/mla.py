"""Latent attention (MLA): vLLM's common code, with PyTorch substitutes for the decode kernel and the cache copies."""

from itertools import pairwise
from typing import Any

import torch
from vllm import _custom_ops
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
from vllm.v1.attention.ops import triton_merge_attn_states
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch

from difftest.cpu.kernels.attention import Mask, Scoring, attend
from difftest.engines.vllm.cpu.attention import paged_rows
from difftest.errors import CouldNotTest


def install() -> None:
    _custom_ops.gather_and_maybe_dequant_cache = _gather_context
    # The interpreted Triton merge takes one launch per token and head, so use vLLM's PyTorch version.
    triton_merge_attn_states.merge_attn_states = _merge_attn_states_torch


def _gather_context(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    seq_starts: torch.Tensor | None = None,
    **for_quantised_caches: Any,
) -> None:
    for request, (first, end) in enumerate(pairwise(cu_seq_lens.tolist())):
        skipped = 0 if seq_starts is None else int(seq_starts[request])
        dst[first:end] = paged_rows(src_cache[:, None], block_table[request], skipped + end - first)[skipped:, 0]


class LatentAttention(CPUMLAImpl):
    def __init__(self, *args: Any, sinks: torch.Tensor | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scoring = Scoring(self.scale, sinks=sinks)

    def forward_mha(
        self, q: Any, kv_c_normed: Any, k_pe: Any, cache: Any, attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Run vLLM's own prefill, unless the layer has sinks, which that would leave out."""
        if self._scoring.sinks is None:
            super().forward_mha(q, kv_c_normed, k_pe, cache, attn_metadata, *args, **kwargs)
            return
        if attn_metadata.prefill.chunked_context is not None:
            raise CouldNotTest("difftest's latent attention takes sinks only in a whole prefill. Set paths to [].")
        expanded = self.kv_b_proj(kv_c_normed)[0].view(len(q), self.num_heads, -1)
        keys = torch.cat([expanded[..., : self.qk_nope_head_dim], k_pe.expand(-1, self.num_heads, -1)], -1)
        values, output = expanded[..., self.qk_nope_head_dim :], kwargs["output"] if "output" in kwargs else args[1]
        for start, end in pairwise(attn_metadata.prefill.query_start_loc.tolist()):
            output[start:end] = attend(q[start:end], keys[start:end], values[start:end], self._scoring, Mask()).flatten(
                1
            )

    def record_logical_topk_ready(self) -> None:
        """Do nothing: a sparse layer calls this to order CUDA streams."""

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *for_quantised_caches: Any,
        **more: Any,
    ) -> None:
        """Write the new rows. vLLM's version views the cache as flat, which fails on a hybrid model's padded pages."""
        if kv_cache.numel():
            rows = (slot_mapping.flatten() >= 0).nonzero()[:, 0]
            slots, size = slot_mapping.flatten()[rows], kv_cache.shape[1]
            entries = torch.cat([kv_c_normed[rows], k_pe[rows].flatten(1)], -1)
            kv_cache[slots // size, slots % size] = entries.to(kv_cache.dtype)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        queries = torch.cat(q, -1) if isinstance(q, tuple) else q  # [requests, heads, latent | rope]
        decode, outputs = attn_metadata.decode, []
        for query, blocks, length in zip(queries, decode.block_table, decode.seq_lens.tolist(), strict=True):
            rows = paged_rows(kv_c_and_k_pe_cache[:, None], blocks, length)
            outputs.append(attend(query[None], rows, rows[..., : self.kv_lora_rank], self._scoring, Mask()))
        return torch.cat(outputs), None


class LatentPrefill(CPUSDPAMLAPrefillBackend):
    def _ragged_sdpa(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run one head at a time, because the scores of all heads over a long prompt take gigabytes."""
        run = super()._ragged_sdpa
        heads = [run(*head, *args, **kwargs) for head in zip(q.split(1, 1), k.split(1, 1), v.split(1, 1), strict=True)]
        if isinstance(heads[0], torch.Tensor):
            return torch.cat(heads, 1)
        outputs, log_sums = zip(*heads, strict=True)  # [tokens, 1, dim] and [1, tokens]
        return torch.cat(outputs, 1), torch.cat(log_sums)


class MlaBackend(CPUMLABackend):
    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size is None or block_size % 16 == 0
