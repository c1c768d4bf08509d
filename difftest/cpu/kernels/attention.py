"""Softmax attention for one sequence, accumulated in float32 as the GPU kernels do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Mask:
    """The rule for which keys a query attends to."""

    causal: bool = True
    reach: int | None = None
    """The largest distance from a query to a visible key. For a window of W tokens this is W - 1."""
    chunk: int | None = None
    """The chunk size for chunked attention: a query attends only to keys in the same chunk."""
    spans: Sequence[tuple[int, int]] = ()
    """Inclusive ranges of positions, such as an image's, within which attention is bidirectional."""
    spans_keep_reach: bool = False
    """Whether `reach` also limits how far back a query attends within a span."""

    def visible(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Return the boolean mask [queries, keys] for the positions `query` [queries, 1] and `key` [keys]."""
        distance = query - key
        seen = distance >= 0 if self.causal else torch.ones_like(distance, dtype=torch.bool)
        if self.chunk is not None:
            seen &= query // self.chunk == key // self.chunk
        if self.reach is not None:
            seen &= distance.abs() <= self.reach
        for first, last in self.spans:
            inside = (query >= first) & (query <= last) & (key >= first) & (key <= last)
            if self.spans_keep_reach and self.reach is not None:
                inside &= distance <= self.reach
            seen |= inside
        return seen


@dataclass(frozen=True)
class Scoring:
    """The settings that turn query-key products into attention weights."""

    scale: float
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]
    alibi_slopes: torch.Tensor | None = None  # [heads]
    alibi_sqrt: bool = False

    def weights(self, products: torch.Tensor, distance: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        """Return the attention weights for `products`, which is overwritten. Both are [heads, queries, keys]."""
        scores = products.mul_(self.scale)
        if self.soft_cap:
            scores = scores.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.alibi_slopes is not None:
            penalty = distance.clamp(min=0).sqrt() if self.alibi_sqrt else distance
            scores -= self.alibi_slopes.float()[:, None, None] * penalty
        scores.masked_fill_(~visible, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring, mask: Mask) -> torch.Tensor:
    """Return the attention output [queries, heads, value_dim] for one sequence.

    `query` is [queries, heads, dim], `key` is [keys, kv_heads, dim] and `value` is [keys, kv_heads, value_dim]. The
    queries are the last tokens of the sequence. Keys outside the visible range are never used, because their pages may
    have been freed.
    """
    (queries, heads, _), keys = query.shape, len(key)
    output = query.new_zeros(queries, heads, value.shape[-1])
    step = max(1, _SCORES_AT_ONCE // max(1, heads * keys))
    key_positions = torch.arange(keys)
    for start in range(0, queries if keys else 0, step):
        rows = query[start : start + step]
        positions = torch.arange(len(rows))[:, None] + (keys - queries + start)
        visible = mask.visible(positions, key_positions)
        seen = visible.any(0).nonzero()[:, 0]
        span = slice(int(seen[0]), int(seen[-1]) + 1)
        products = _grouped_matmul(rows.float().transpose(0, 1), key[span].float().permute(1, 2, 0))
        weights = scoring.weights(products, positions - key_positions[span], visible[:, span])
        output[start : start + step] = _weighted_sum(weights, value[span].float(), visible[:, span])
    return output


def _grouped_matmul(per_head: torch.Tensor, per_group: torch.Tensor) -> torch.Tensor:
    """Multiply [heads, m, k] by [kv_heads, k, n], giving [heads, m, n]."""
    heads, rows, inner = per_head.shape
    return (per_head.reshape(len(per_group), -1, inner) @ per_group).view(heads, rows, -1)


def _weighted_sum(weights: torch.Tensor, value: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    """Sum the weighted values. A NaN or infinity reaches only the queries that attend to it, to localise faults."""
    broken = ~value.isfinite()
    output = _grouped_matmul(weights, value.masked_fill(broken, 0).transpose(0, 1))
    if broken.any():
        output[_grouped_matmul(visible.float().expand_as(weights), broken.float().transpose(0, 1)) > 0] = torch.nan
    return output.transpose(0, 1)
