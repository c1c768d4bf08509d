"""Send a round of requests to a pooling model, and save what comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from difftest.engines.pooling import Pooler
from difftest.engines.request import Request
from difftest.trace import records
from difftest.trace.pooling import OUTPUT


def run(pooler: Pooler, requests: Sequence[Request], files: Mapping[str, Path]) -> None:
    """Write each request's output to its file, as [rows, width]. Pairs go through another API than single texts."""
    import torch
    from safetensors.torch import save_file

    groups = ([request for request in requests if bool(request.input.pair) == pairs] for pairs in (False, True))
    for group in filter(None, groups):
        for request, output in zip(group, pooler.pool(group), strict=True):
            with records.atomically(files[request.id]) as file:
                save_file({OUTPUT: torch.atleast_2d(torch.as_tensor(output)).cpu().contiguous().clone()}, file)
