"""Run sparse (DSA) layers with the dense latent attention. See `difftest.cpu.kernels.sparse`."""

from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.server_args import ServerArgs

from difftest.cpu.kernels.sparse import require_all_selected
from difftest.observe.wrapping import wrap


def install() -> None:
    Indexer.forward_native = _select_all
    wrap(ServerArgs, "resolve_once", _as_on_hopper)


def _as_on_hopper(original: Any, /, *args: Any) -> Any:
    """Answer for the GPU, which SGLang asks on any device when it chooses the cache's dtype for a sparse model."""
    with patch.object(torch.cuda, "get_device_capability", lambda device=None: (9, 0)):
        return original(*args)


def _select_all(self: Any, x: Any, q_lora: Any, positions: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    require_all_selected(int(positions.max()) + 1, self.index_topk)
