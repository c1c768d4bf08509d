"""SGLang's torch_native backend, extended with the layer options that a GPU backend supports.

Upstream's version ignores soft caps, sinks and chunks, reads a sliding layer's pool with the full pool's slots, and
treats MLA's expanded prefill as the absorbed form. Its cache writes are kept; the attention itself is replaced.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.layers.rotary_embedding import RotaryEmbedding, factory

from difftest.checkpoint.rounding import FORMATS, nearest
from difftest.cpu.kernels.attention import Mask, Scoring, attend
from difftest.engines.sglang.quantised import cache_scale
from difftest.errors import CouldNotTest
from difftest.observe.wrapping import wrap


def install() -> None:
    # SGLang checks for this name to skip Triton kernels that only do bookkeeping, so the name must stay.
    register_attention_backend("torch_native")(PagedAttention)
    # On the CPU device, MLA models would get a rotary embedding that supports only one kind of scaling.
    factory.get_rope_cpu = lambda *settings: factory.get_rope(*settings[:-1])
    wrap(RotaryEmbedding, "forward", _rotate_in_place)


def _rotate_in_place(original: Any, rotary: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Write the result into the query and the key, as the GPU kernel does. Llama 4 discards what is returned."""
    rotated = original(rotary, *args, **kwargs)
    if type(rotary).forward_cuda is RotaryEmbedding.forward_cuda:
        for given, result in zip(args[1:3], rotated, strict=False):
            given.copy_(result)
    return rotated


class PagedAttention(TorchNativeAttnBackend):
    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        self._is_latent = model_runner.use_mla_backend
        self._chunk = model_runner.model_config.attention_chunk_size
        self._fp8 = FORMATS.get(model_runner.kv_cache_dtype)

    def forward_extend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **extra: Any
    ) -> torch.Tensor:
        scoring, verifies = _scoring(layer, extra), forward_batch.forward_mode.is_target_verify()
        if verifies:
            counts, slots = map(list, zip(*self._draft_paths(forward_batch), strict=True))
        else:
            counts, slots = list(forward_batch.extend_seq_lens_cpu), self.slots(layer, forward_batch)
        if self._is_latent and not save_kv_cache:
            if verifies or any(forward_batch.extend_prefix_lens_cpu):
                raise _refusal(layer, "expanded keys over a cached prefix")
            return self._attend(
                q, counts, zip(*(t[: sum(counts)].split(counts) for t in (k, v)), strict=True), layer, scoring
            )
        super().forward_extend(q.contiguous(), *self._to_store(layer, k, v), layer, forward_batch, save_kv_cache)
        return self._attend(self._rounded(q), counts, self._cached(layer, slots), layer, scoring)

    def forward_decode(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **extra: Any
    ) -> torch.Tensor:
        scoring = _scoring(layer, extra)
        super().forward_decode(q.contiguous(), *self._to_store(layer, k, v), layer, forward_batch, save_kv_cache)
        slots = self.slots(layer, forward_batch)
        return self._attend(self._rounded(q), [1] * len(slots), self._cached(layer, slots), layer, scoring)

    def _scales(self, layer: Any) -> tuple[float, float]:
        scaled = self._fp8 and not self._is_latent
        return (cache_scale(layer, "key"), cache_scale(layer, "value")) if scaled else (1.0, 1.0)

    def _to_store(self, layer: Any, k: Any, v: Any) -> tuple[Any, Any]:
        """Divide by an FP8 cache's scales, which the GPU backends pass to the pool and the parent class does not."""
        k_scale, v_scale = self._scales(layer)
        return (k, v) if k is None or k_scale == v_scale == 1 else (k / k_scale, v / v_scale)

    def _rounded(self, q: torch.Tensor) -> torch.Tensor:
        """Round the queries to an FP8 cache's format, as FlashAttention 3 does."""
        return nearest(q, self._fp8).to(q.dtype) if self._fp8 else q

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """Return the length of the requests with which data-parallel attention pads a batch."""
        return 1

    def _keep_buffers(self, query: Any, output: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> None:
        """Save the layer's [slots, heads, dim] buffers. The parent class calls this after it stores the new rows."""
        self._buffers = keys, values

    _run_sdpa_forward_extend = _run_sdpa_forward_decode = _keep_buffers

    def _cached(self, layer: Any, sequences: Iterable[torch.Tensor]) -> Any:
        keys, values = self._buffers
        if keys.element_size() == 1 and (keys.dtype not in FORMATS or keys.shape[-1] != layer.qk_head_dim):
            raise _refusal(layer, "a cache that is quantised in blocks")
        k_scale, v_scale = self._scales(layer)
        for sequence in sequences:
            slots = self._in_pool(layer, sequence)
            if self._fp8:
                yield keys[slots].float() * k_scale, values[slots].float() * v_scale
            else:
                yield keys[slots], values[slots]

    def slots(self, layer: Any, batch: Any) -> list[torch.Tensor]:
        """Return the slots of each sequence that the batch's queries attend to."""
        found = []
        for request, length in enumerate(batch.seq_lens.tolist()):
            encoded = 0 if batch.encoder_lens is None else int(batch.encoder_lens[request])
            span = slice(0, encoded) if layer.is_cross_attention else slice(encoded, encoded + length)
            found.append(self.req_to_token_pool.req_to_token[batch.req_pool_indices[request], span])
        return found

    def _draft_paths(self, batch: Any) -> Iterator[tuple[int, torch.Tensor]]:
        """Split a verify step into sequences by the engine's tree mask. Yield each one's query count and slots."""
        width, lengths = batch.spec_info.draft_token_num, batch.seq_lens.tolist()
        sizes = [width * (length + width) for length in lengths]
        for request, flat in enumerate(batch.spec_info.custom_mask[: sum(sizes)].split(sizes)):
            mask = flat.view(width, -1).bool()
            slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices[request], : mask.shape[1]]
            is_chain = torch.equal(mask, torch.ones_like(mask).tril(lengths[request]))
            yield from [(width, slots)] if is_chain else [(1, slots[visible]) for visible in mask]

    def _in_pool(self, layer: Any, slots: torch.Tensor) -> torch.Tensor:
        pool = self.token_to_kv_pool
        if not self.use_sliding_window_kv_pool or not pool.layers_mapping[layer.layer_id][1]:
            return slots.long()
        if not hasattr(self, "runner_ids"):  # before 1.0
            return pool.translate_loc_from_full_to_swa(slots.long()).long()
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        return self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long()).long()

    def _attend(self, q: torch.Tensor, counts: list[int], sequences: Any, layer: Any, scoring: Scoring) -> torch.Tensor:
        queries, mask = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), self._mask(layer)
        output = q.new_zeros(len(queries), layer.tp_q_head_num, layer.v_head_dim)
        start = 0
        for count, (keys, values) in zip(counts, sequences, strict=True):
            output[start : start + count] = attend(queries[start : start + count], keys, values, scoring, mask)
            start += count
        return output.flatten(1)

    def _mask(self, layer: Any) -> Mask:
        if layer.is_cross_attention:
            return Mask(causal=False)
        reach = layer.sliding_window_size  # models pass their window size minus one
        return Mask(
            causal=layer.attn_type == AttentionType.DECODER,
            reach=reach if reach is not None and reach > -1 else None,
            chunk=self._chunk if layer.use_irope else None,
        )


def _scoring(layer: Any, extra: dict[str, Any]) -> Scoring:
    given = {name: value for name, value in extra.items() if value is not None and value is not False}
    sinks = given.pop("sinks", given.pop("attn_sink", None))  # latent attention has its own name for them
    unknown = list(given)
    if layer.xai_temperature_len > 0:
        unknown.append("a temperature that depends on length")
    if layer.logit_cap and layer.logit_capping_method != "tanh":
        unknown.append(f"capping by {layer.logit_capping_method}")
    if layer.pos_encoding_mode != "NONE":
        unknown.append(f"the position encoding {layer.pos_encoding_mode}")
    if getattr(layer, "window_anchor_at_start", False):
        unknown.append("an anchored window")
    if unknown:
        raise _refusal(layer, ", ".join(unknown))
    return Scoring(layer.scaling, layer.logit_cap, sinks)


def _refusal(layer: Any, feature: str) -> CouldNotTest:
    return CouldNotTest(
        f"The attention of layer {layer.layer_id} asks for {feature}, which difftest's CPU attention lacks. "
        "Try args: {attention_backend: triton}, or run on a GPU."
    )
