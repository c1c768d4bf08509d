"""One decode step of Mamba's selective scan. In Triton's interpreter it takes a program for every channel."""

import torch
from torch.nn.functional import silu, softplus

NAME = "selective scan step"


def step(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    skip: torch.Tensor,
    *,
    z: torch.Tensor,
    dt_bias: torch.Tensor,
    dt_softplus: bool,
    state_batch_indices: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Advance the requests' rows of `state` [slots, channels, 1, size], and write the gated output to `out`.

    `x`, `dt`, `z` and `out` are [requests, channels, 1], `a` is [channels, 1, size], and `b` and `c` are
    [requests, 1, size]. A request with a negative slot is padding.
    """
    rows = (state_batch_indices >= 0).nonzero()[:, 0]
    slots, inputs, delta = state_batch_indices[rows].long(), x[rows].float(), dt[rows].float() + dt_bias.float()
    delta = (softplus(delta) if dt_softplus else delta)[..., None]
    new = state[slots].float() * (delta * a.float()).exp() + delta * b[rows, None].float() * inputs[..., None]
    state[slots] = new.to(state.dtype)
    scanned = (new * c[rows, None].float()).sum(-1) + inputs * skip.float()
    out[rows] = (scanned * silu(z[rows].float())).to(out.dtype)
