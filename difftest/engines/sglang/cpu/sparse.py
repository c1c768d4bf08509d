"""Run sparse (DSA) layers with the dense latent attention. See `difftest.cpu.kernels.sparse`."""

from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.mem_cache import kv_cache_dtype
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, handle_attention_dsa
from sglang.srt.server_args import ServerArgs

from difftest.cpu.kernels.sparse import require_all_selected
from difftest.observe.wrapping import wrap


def install() -> None:
    Indexer.forward_native = _select_all
    with suppress(ImportError):
        from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool

        IndexerKPool.forward_native = _select_all
    # A sparse layer always takes the absorbed form of latent attention, as it does on SGLang's own backend for it.
    dense = AttentionBackendRegistry.get_handler("torch_native")
    AttentionBackendRegistry.register(
        "torch_native",
        lambda layer, batch: (handle_attention_dsa if getattr(layer, "use_dsa", False) else dense)(layer, batch),
    )
    wrap(kv_cache_dtype, "configure_kv_cache_dtype", _in_the_models_dtype)
    wrap(ServerArgs, "resolve_once", _as_on_hopper)


def _as_on_hopper(original: Any, /, *args: Any) -> Any:
    """Answer for the GPU, which SGLang asks on any device when it chooses the cache's dtype for a sparse model."""
    with patch.object(torch.cuda, "get_device_capability", lambda device=None: (9, 0)):
        return original(*args)


def _in_the_models_dtype(original: Any, /, **settings: Any) -> Any:
    """Keep a float32 model's cache in float32. The GPU kernels need bfloat16, whose rounding would hide the rest."""
    model = settings.get("model_config")
    if model and is_deepseek_dsa(model.hf_config) and settings["server_args_kv_cache_dtype"] == "bfloat16":
        settings["server_args_kv_cache_dtype"] = "auto"
    return original(**settings)


def _select_all(self: Any, x: Any, q_lora: Any, positions: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    require_all_selected(int(positions.max()) + 1, self.index_topk)
