"""The routed experts of a mixture-of-experts layer, and top-k routing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch.nn.functional import gelu, linear, relu, silu

Activation = Callable[[torch.Tensor], torch.Tensor]

POINTWISE: dict[str, Activation] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "relu2": lambda x: relu(x).square(),
}


def gated(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def swiglu_clamped_before(
    x: torch.Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0, interleaved: bool = False
) -> torch.Tensor:
    """Apply SwiGLU with the gate clamped before the SiLU, as in gpt-oss and DeepSeek-V4."""
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def swiglu_clamped_after(x: torch.Tensor, limit: float) -> torch.Tensor:
    """Apply SwiGLU with the gate clamped after the SiLU, as in Step-3.5."""
    gate, up = x.chunk(2, -1)
    return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(x: torch.Tensor, gate_cap: float, up_cap: float | None) -> torch.Tensor:
    """Apply Kimi-K3's gated activation, which has soft caps instead of clamps."""
    gate, up = x.chunk(2, -1)
    return soft_capped(gate, gate_cap) * gate.sigmoid() * soft_capped(up, up_cap)


def soft_capped(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else (x / cap).tanh() * cap


class Weights(Protocol):
    """One projection of every expert: a stacked tensor, or something that decodes an expert on demand."""

    def __getitem__(self, expert: int, /) -> torch.Tensor: ...


@dataclass(frozen=True)
class Experts:
    """The weights and the activation of one layer's routed experts."""

    up: Weights  # [experts, width, hidden]; with a gated activation, the width includes the gate
    down: Weights  # [experts, hidden, intermediate]
    activation: Activation
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    weight_on_input: bool = False
    """Whether the router weight multiplies an expert's input instead of its output."""
    round_input: Activation = torch.Tensor.float
    round_inner: Activation = torch.Tensor.float
    """How a quantised kernel rounds the inputs of the first and the second projection."""

    def __call__(self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Return the weighted sum of the chosen experts' outputs, as float32 [tokens, hidden].

        `x` is [tokens, hidden]. `weights` and `chosen` are [tokens, k]. The id -1 marks an expert on another rank.
        """
        total = torch.zeros(x.shape, dtype=torch.float32)
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, slots = (chosen == expert).nonzero(as_tuple=True)
            total.index_add_(0, rows, self._run(expert, x[rows], weights[rows, slots, None].float()))
        return total

    def _run(self, expert: int, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        inner = _project(self.round_input(x * weight if self.weight_on_input else x), self.up, self.up_bias, expert)
        inner = self.activation(inner.to(x.dtype).float()).to(x.dtype)
        output = _project(self.round_inner(inner), self.down, self.down_bias, expert)
        return output if self.weight_on_input else output * weight


def _project(x: torch.Tensor, weight: Weights, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
    return linear(x.float(), weight[expert].float(), None if bias is None else bias[expert].float())


def choose(
    scores: torch.Tensor, count: int, bias: torch.Tensor | None, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights and ids of the top experts, both [tokens, count], for `scores` [tokens, experts].

    The bias affects which experts are chosen, but not their weights.
    """
    # The sort is stable because the GPU kernels break a tie towards the lower index.
    chosen = (scores if bias is None else scores + bias).argsort(dim=-1, descending=True, stable=True)[:, :count]
    weights = scores.gather(1, chosen)
    if renormalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
    return weights, chosen
