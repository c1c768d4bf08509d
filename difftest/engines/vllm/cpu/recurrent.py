"""Substitutes for the state gather and scatter, whose launchers require CUDA. Other state kernels are interpreted."""

import torch
from vllm.model_executor.layers.mamba.ops import gather_initial_states, scatter_states


def install() -> None:
    gather_initial_states.gather_initial_states = _gather
    _scatter.register_warmup = lambda *args, **kwargs: None  # type: ignore[attr-defined]
    scatter_states.scatter_states = _scatter


def _gather(state: torch.Tensor, indices: torch.Tensor, has_initial_state: torch.Tensor) -> torch.Tensor:
    rows = state[indices.long()]
    rows[~has_initial_state] = 0
    return rows


def _scatter(state: torch.Tensor, src: torch.Tensor, indices: torch.Tensor) -> None:
    state[indices.long()] = src.to(state.dtype)
