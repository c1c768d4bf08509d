"""Run sparse (DSA) layers with the dense latent attention. See `difftest.cpu.kernels.sparse`."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

from difftest.cpu.kernels.sparse import require_all_selected
from difftest.observe.wrapping import wrap


def install() -> None:
    wrap(MLAAttention, "__init__", _as_dense)
    wrap(SparseAttnIndexer, "__init__", _without_cache)
    SparseAttnIndexer.forward_native = _select_all


def _as_dense(original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs | ({"use_sparse": False} if kwargs.get("use_sparse") else {}))


def _without_cache(original: Any, indexer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Keep vLLM from allocating the indexer's cache, whose metadata builder needs a GPU."""
    original(indexer, *args, **kwargs)
    get_current_vllm_config().compilation_config.static_forward_context.pop(indexer.k_cache.prefix, None)


def _select_all(self: Any, *args: Any, **kwargs: Any) -> Any:
    for metadata in (get_forward_context().attn_metadata or {}).values():
        require_all_selected(getattr(metadata, "max_seq_len", 0), self.topk_tokens)
    return self.topk_indices_buffer
