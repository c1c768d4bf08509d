"""Faults that leave a step's output correct, but corrupt the cache or state that later steps read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.detection.planted.activations import POSITION
from benchmarks.detection.planted.batch import Batch
from benchmarks.detection.planted.parts import around, is_vllm, kernel, through_fp8


def cached_keys_fp8(model: Any) -> None:
    _after_attention(model, lambda batch: batch.in_cache(batch.slots, "key", through_fp8))


def cached_values_scaled(model: Any) -> None:
    _after_attention(model, lambda batch: batch.in_cache(batch.slots, "value", lambda values: values * 1.05))


def cached_value_lost(model: Any) -> None:
    _after_attention(
        model, lambda batch: batch.in_cache(batch.slots[batch.rows_at(POSITION)], "value", torch.zeros_like)
    )


def decode_keys_lost(model: Any) -> None:
    _after_attention(model, lambda batch: batch.in_cache(batch.slots[batch.rows_on("decode")], "key", torch.zeros_like))


def cached_row_overwritten(model: Any) -> None:
    def overwrite(batch: Batch) -> None:
        for slot in batch.slots[batch.rows_on("decode")]:
            batch.in_cache(torch.stack([slot - 1, slot]), "value", lambda pair: pair[[1, 1]])

    _after_attention(model, overwrite)


def conv_state_not_carried(model: Any) -> None:
    def prefill(original: Any, *args: Any, has_initial_state: torch.Tensor, **kwargs: Any) -> Any:
        return original(*args, has_initial_state=torch.zeros_like(has_initial_state), **kwargs)

    around(_conv_source(model), "causal_conv1d_fn", prefill)


def conv_state_frozen(model: Any) -> None:
    def decode(original: Any, given: torch.Tensor, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        slots = kwargs["conv_state_indices"].flatten().long()
        before = states[slots]
        result = original(given, states, *args, **kwargs)
        states[slots] = before
        return result

    around(_conv_source(model), "causal_conv1d_update", decode)


def conv_state_fp8(model: Any) -> None:
    def prefill(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        states, slots = kwargs["conv_states"], kwargs["cache_indices"].flatten().long()
        states[slots] = through_fp8(states[slots])
        return result

    around(_conv_source(model), "causal_conv1d_fn", prefill)


def _after_attention(model: Any, corrupt: Callable[[Batch], None]) -> None:
    batch = Batch(model)
    kernel(model).register_forward_hook(lambda *call: corrupt(batch))


def _conv_source(model: Any) -> Any:
    """Return the Python module that calls the convolution kernels."""
    first = model.model.layers[0]
    return sys.modules[type(first.short_conv if is_vllm(model) else first.conv).__module__]
