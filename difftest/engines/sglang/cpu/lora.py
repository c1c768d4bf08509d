"""LoRA on the CPU route: no pinned memory, and PyTorch for the default backend's kernels.

The substitutes read the same segments, permutation, ranks and scales as the kernels, so SGLang's own code still decides
which adapter each row gets. A backend that the case names runs as it is, in Triton's interpreter.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from difftest.cpu.patching import Overlay
from difftest.errors import CouldNotTest
from difftest.observe.wrapping import wrap
from difftest.registry import TRACE_VARIABLE
from difftest.trace import records
from difftest.trace.capture import Launch

NAME = "LoRA matmuls"
_PACKAGE = "sglang.srt.lora"
_BACKENDS = {"csgmv": "chunked_backend", "triton": "triton_backend", "torch_native": "torch_backend"}


def install() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager

    wrap(LoRAManager, "__init__", _start_manager)


def is_substituted(module: Any) -> bool:
    """Return whether `module` is a LoRA layer that runs the substitutes."""
    backend = sys.modules.get(type(getattr(module, "lora_backend", None)).__module__)
    return getattr(backend, "chunked_sgmv_lora_shrink_forward", None) is shrink


def _start_manager(original: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    if (name := kwargs["lora_backend"]) not in _BACKENDS:
        raise CouldNotTest(f'SGLang\'s lora_backend "{name}" cannot run on a CPU. Leave it out, or run on a GPU.')
    backend = importlib.import_module(f"{_PACKAGE}.backend.{_BACKENDS[name]}")
    _without_pinning()
    lora_tuning_config.get_device_name = lambda *unused: "cpu"
    wrap(FusedMoEWithLoRA, "__init__", _refuse_experts)
    launch = Path(os.environ.get(TRACE_VARIABLE, ""), "launch.json")
    if name == "csgmv" and not (launch.exists() and "lora_backend" in records.read(launch, Launch).args):
        vars(backend).update(
            chunked_sgmv_lora_shrink_forward=shrink,
            chunked_sgmv_lora_expand_forward=expand,
            chunked_embedding_lora_a_forward=look_up,
        )
    original(*args, **kwargs)


def _refuse_experts(*unused: Any, **more: Any) -> None:
    raise CouldNotTest(
        "SGLang runs the experts through its LoRA kernels when the MLP's projections are LoRA targets, and difftest "
        "cannot run those on a CPU. Run it on a GPU."
    )


def _without_pinning() -> None:
    def unpinned(factory: Any) -> Any:
        return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)

    factories = {name: unpinned(getattr(torch, name)) for name in ("tensor", "empty", "zeros", "arange")}
    for name, module in [*sys.modules.items()]:
        if name.startswith(_PACKAGE) and getattr(module, "torch", None) is torch:
            vars(module)["torch"] = Overlay(torch, **factories)
    wrap(torch.Tensor, "pin_memory", lambda original, tensor, *unused: tensor)


def _groups(batch_info: Any) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yield the slot, the rank and the rows of each adapter in a batch."""
    count, rows = batch_info.num_segments, dict[int, list[torch.Tensor]]()
    bounds = pairwise(batch_info.seg_indptr[: count + 1].tolist())
    for slot, (start, stop) in zip(batch_info.weight_indices[:count].tolist(), bounds, strict=True):
        rows.setdefault(slot, []).append(batch_info.permutation[start:stop])
    for slot, segments in rows.items():
        if rank := int(batch_info.lora_ranks[slot]):
            yield slot, rank, torch.cat(segments).long()


def shrink(x: torch.Tensor, weights: torch.Tensor, batch_info: Any, num_slices: int) -> torch.Tensor:
    """Multiply x [tokens, inputs] by each row's A, from `weights` [slots, slices * largest rank, inputs]."""
    result = x.new_zeros(len(x), weights.shape[1])
    for slot, rank, rows in _groups(batch_info):
        a = weights[slot, : rank * num_slices]
        result[rows, : len(a)] = (x[rows].float() @ a.float().T).to(x.dtype)
    return result


def expand(
    x: torch.Tensor,
    weights: torch.Tensor,
    batch_info: Any,
    slice_offsets: torch.Tensor,
    base_output: torch.Tensor | None,
    **unused: Any,
) -> torch.Tensor:
    """Add the result of `shrink` times each row's scaled B, from `weights` [slots, outputs, largest rank]."""
    result = x.new_zeros(len(x), weights.shape[1]) if base_output is None else base_output
    for slot, rank, rows in _groups(batch_info):
        for part, (start, stop) in enumerate(pairwise(slice_offsets.tolist())):
            update = x[rows, part * rank : (part + 1) * rank].float() @ weights[slot, start:stop, :rank].float().T
            result[rows, start:stop] += (update * batch_info.scalings[slot]).to(x.dtype)
    return result


def look_up(input_ids: torch.Tensor, weights: torch.Tensor, batch_info: Any, **unused: Any) -> torch.Tensor:
    """Return each token's column of its row's A, from `weights` [slots, largest rank, vocabulary]."""
    result = weights.new_zeros(len(input_ids), weights.shape[1])
    for slot, rank, rows in _groups(batch_info):
        result[rows, :rank] = weights[slot, :rank].T[input_ids[rows]]
    return result
