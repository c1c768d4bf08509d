"""Seeded weights that expose faults: no norm is all ones, no bias is all zeros and no attention is uniform."""

from __future__ import annotations

import hashlib
import math
import re

import torch


def seeded(name: str, shape: tuple[int, ...], initial: torch.Tensor | None = None) -> torch.Tensor:
    """Return float32 values that depend only on the arguments. ``stock`` is the model's default initialisation."""
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    leaf = name.rpartition(".")[2]
    if leaf == "A_log":
        return 0.5 + 0.3 * noise  # with dt_bias, this makes a recurrent state last tens of tokens
    if leaf == "dt_bias" or name.endswith("dt_proj.bias"):
        return -3 + 0.3 * noise
    if re.search(r"bias(es)?$", leaf):
        return 0.1 * noise
    if sum(size > 1 for size in shape) <= 1 or "norm" in ".".join(name.split(".")[-2:]):
        # Some norms scale by their weight and some by one plus it, so start from the default value.
        return (1 if initial is None else initial.float()) + 0.1 * noise
    inputs = math.prod(shape[1:]) if len(shape) > 3 else shape[-1]
    return noise / math.sqrt(max(inputs, 1))


@torch.no_grad()
def reseed(model: torch.nn.Module) -> None:
    saved = model.state_dict()
    routing = [(name, buffer) for name, buffer in model.named_buffers() if name in saved and name.endswith("_bias")]
    for name, tensor in [*model.named_parameters(), *routing]:
        if tensor.is_floating_point():
            tensor.copy_(seeded(name, tuple(tensor.shape), tensor))
