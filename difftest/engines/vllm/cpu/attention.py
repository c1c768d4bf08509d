"""Paged attention in PyTorch, over TRITON_ATTN's cache layout and metadata.

Unsupported features (cache scales per token, per-request masks) fall back to its interpreted kernel.
"""

from itertools import pairwise
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.attention.ops import triton_reshape_and_cache_flash

from difftest.checkpoint.rounding import DTYPES, nearest
from difftest.cpu.kernels.attention import Mask, Scoring, attend
from difftest.cpu.patching import Overlay
from difftest.engines.vllm.quantised import CACHE_ROUNDINGS

_UNQUANTISED = ("auto", "float16", "bfloat16")


def install() -> None:
    """Fake a device capability for TRITON_ATTN's cache write, which uses it to size tiles and to check for FP8."""
    cuda = Overlay(torch.cuda, get_device_capability=lambda device=None: (9, 0))
    triton_reshape_and_cache_flash.torch = Overlay(torch, cuda=cuda)
    triton_reshape_and_cache_flash.current_platform = Overlay(current_platform, has_device_capability=lambda *_: True)


def paged_rows(cache: torch.Tensor, blocks: torch.Tensor, length: int) -> torch.Tensor:
    """Return a copy of one request's rows, [length, heads, width], from `cache` [blocks, heads, block_size, width].

    Both the tensor and the metadata's table use the kernel's blocks, which may be smaller than the cache manager's.
    """
    positions, size = torch.arange(length), cache.shape[2]
    return cache[blocks[positions // size].long(), :, positions % size]


class PagedAttention(TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        rounding = CACHE_ROUNDINGS.get(self.kv_cache_dtype)
        self._fp8 = rounding.format if rounding and rounding.static else None
        self.supports_quant_query_input = self._fp8 == "e4m3"  # as on CUDA, the layer then quantises the queries

    def _has_plain_cache(self) -> bool:
        plain = self._fp8 is not None or self.kv_cache_dtype in _UNQUANTISED
        return self.attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER) and plain

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if not self._has_plain_cache():
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        rows = (slot_mapping >= 0).nonzero()[:, 0]  # padding has no slot
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        key, value = key[rows], value[rows]
        if self._fp8:
            scaled = (key.float() / layer._k_scale.reshape(-1, 1), value.float() / layer._v_scale.reshape(-1, 1))
            key, value = (nearest(part, self._fp8).to(DTYPES[self._fp8]).view(kv_cache.dtype) for part in scaled)
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1).to(kv_cache.dtype)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *scales: Any,
        **fused: Any,
    ) -> torch.Tensor:
        if not self._covers(attn_metadata) or any(option is not None for option in (*scales, *fused.values())):
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, *scales, **fused)
        scoring = Scoring(self.scale, self.logits_soft_cap, self.sinks, self.alibi_slopes, self.use_alibi_sqrt)
        starts = attn_metadata.query_start_loc.tolist()
        if query.itemsize == 1:
            query = query.float() * layer._q_scale.repeat_interleave(self.num_heads // layer._q_scale.numel())[:, None]
        for request, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            cached = paged_rows(kv_cache, attn_metadata.block_table[request], length)
            keys, values = cached[..., : self.head_size], cached[..., self.head_size :]
            if self._fp8:
                keys = keys.view(DTYPES[self._fp8]).float() * layer._k_scale.reshape(-1, 1)
                values = values.view(DTYPES[self._fp8]).float() * layer._v_scale.reshape(-1, 1)
            output[rows] = attend(query[rows], keys, values, scoring, self._mask(layer, attn_metadata, request))
        return output

    def _forward_encoder_attention(
        self, query: Any, key: Any, value: Any, output: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> torch.Tensor:
        if self.kv_cache_dtype not in _UNQUANTISED:  # vLLM refuses this
            return super()._forward_encoder_attention(query, key, value, output, attn_metadata, layer)
        reach = self.sliding_window[0]
        scoring, mask = Scoring(self.scale, sinks=self.sinks), Mask(causal=False, reach=reach if reach > 0 else None)
        for start, end in pairwise(attn_metadata.query_start_loc.tolist()):
            output[start:end] = attend(query[start:end], key[start:end], value[start:end], scoring, mask)
        return output

    def _covers(self, metadata: Any) -> bool:
        return (
            metadata is not None
            and self._has_plain_cache()
            and (metadata.causal is True or self.attn_type == AttentionType.ENCODER_DECODER)
            and metadata.rswa_window is None
            and self.chunk_lookback < 0
        )

    def _mask(self, layer: Any, metadata: Any, request: int) -> Mask:
        reach, spans = self.sliding_window[0], metadata.mm_prefix_range_tensor
        return Mask(
            causal=metadata.causal,
            reach=reach if reach >= 0 else None,
            spans=[] if spans is None else [(first, last) for first, last in spans[request].tolist() if first < last],
            spans_keep_reach=getattr(layer, "mm_prefix_clamp_sliding_window", False),
        )


class PagedBackend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in a closed enum

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return True
