"""Read and overwrite an activation as [tokens, width], whatever its layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

Exchange = Callable[[torch.Tensor], torch.Tensor | None]
"""A function that takes rows [tokens, width] and returns their replacement, or None to leave them."""


def exchange(tensor: torch.Tensor, tokens: int, swap: Exchange, *, heads_first: bool | None = None) -> None:
    """Pass `tensor` to `swap` as [tokens, width], and write any replacement back unless the tensor is broadcast."""
    view = _tokens_first(tensor, tokens, heads_first)
    if view is None or (new := swap(view.reshape(tokens, -1))) is None:
        return
    if all(step or size == 1 for step, size in zip(view.stride(), view.shape, strict=True)):
        view.copy_(new.reshape(view.shape))  # in place, since the caller may hold the same tensor


def exchange_routes(chosen: torch.Tensor, weights: torch.Tensor, swap: Exchange) -> None:
    """Pass the expert ids and then their weights, both [tokens, k], to `swap` as one [tokens, 2k] tensor."""
    new = swap(torch.cat([chosen.float(), weights.float()], 1))
    if new is not None:
        chosen.copy_(new[:, : chosen.shape[1]])
        weights.copy_(new[:, chosen.shape[1] :])


def weights_for(chosen: torch.Tensor, values: Iterable[Any]) -> torch.Tensor | None:
    """Return the first floating-point tensor in `values` that has the shape of the expert ids, or None."""
    alike = [v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point() and v.shape == chosen.shape]
    return next(iter(alike), None)


def _tokens_first(tensor: torch.Tensor, tokens: int, heads_first: bool | None) -> torch.Tensor | None:
    if tensor.ndim > 2 and len(tensor) == 1:
        tensor = tensor[0]
        if heads_first is None and tensor.ndim == 3 and tensor.shape[1] == tokens:
            # With as many heads as tokens, only the strides show that the two were transposed.
            heads_first = len(tensor) != tokens or tensor.stride(0) < tensor.stride(1)
        if heads_first:
            tensor = tensor.transpose(0, 1)
    if not tensor.numel() or len(tensor) < tokens:
        return None
    # A norm over heads is given [tokens * heads, head_dim]. Any other surplus is padding.
    return tensor if len(tensor) % tokens == 0 else tensor[:tokens]
