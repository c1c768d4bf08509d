"""Track the requests in the engine's current step, for faults that affect only one serving path."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch

from benchmarks.detection.planted.parts import Change, block, is_vllm, kernel

Path = Literal["first", "lone", "chunk", "prefix", "decode"]


@dataclass(frozen=True)
class Request:
    rows: slice
    start: int
    path: Path


class Batch:
    """The requests in the current step of `model`. There are none while the engine warms up without a cache."""

    def __init__(self, model: Any) -> None:
        self.requests: list[Request] = []
        self.positions = self.slots = torch.zeros(0, dtype=torch.long)
        self._model, self._ends = model, set[int]()
        self._signature = inspect.signature(block(model).forward)
        block(model).register_forward_pre_hook(self._begin, with_kwargs=True)

    def on(self, path: Path) -> list[Request]:
        return [request for request in self.requests if request.path == path]

    def rows_on(self, path: Path) -> list[int]:
        return [row for request in self.on(path) for row in range(request.rows.start, request.rows.stop)]

    def rows_at(self, position: int) -> list[int]:
        return [row for row, at in enumerate(self.positions.tolist()) if at == position]

    def in_cache(self, slots: torch.Tensor, kind: Literal["key", "value"], change: Change) -> None:
        """Apply `change` to the layer's cached keys or values at `slots`, shaped [slots, heads, head_dim]."""
        layer = kernel(self._model)
        if not len(slots):
            return
        if is_vllm(self._model):
            cached = layer.kv_cache.chunk(2, -1)[kind == "value"]  # [blocks, heads, tokens, head_dim]
            where: Any = (slots // cached.shape[2], slice(None), slots % cached.shape[2])
        else:
            from sglang.srt.model_executor.forward_context import get_kv_layers

            cached, where = get_kv_layers().read(layer.layer_id).kv()[kind == "value"], slots
        cached[where] = change(cached[where])

    def _begin(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = self._signature.bind(*args, **kwargs).arguments
        bounds, self.slots = self._of_vllm() if is_vllm(self._model) else _of_sglang(given["forward_batch"])
        self.positions = given["positions"][: bounds[-1]]
        self.requests = [self._request(first, stop) for first, stop in pairwise(bounds)]
        self._ends = {int(self.positions[stop - 1]) + 1 for stop in bounds[1:]}

    def _request(self, first: int, stop: int) -> Request:
        start, single = int(self.positions[first]), stop - first == 1
        if not start:
            return Request(slice(first, stop), start, "lone" if single else "first")
        # A later chunk starts where the previous step ended. A prefix hit starts where no step ended.
        return Request(slice(first, stop), start, "decode" if single else "chunk" if start in self._ends else "prefix")

    def _of_vllm(self) -> tuple[list[int], torch.Tensor]:
        from vllm.forward_context import get_forward_context

        metadata = (get_forward_context().attn_metadata or {}).get(kernel(self._model).layer_name)
        return ([0], self.slots[:0]) if metadata is None else (metadata.query_start_loc.tolist(), metadata.slot_mapping)


def _of_sglang(batch: Any) -> tuple[list[int], torch.Tensor]:
    counts = batch.extend_seq_lens_cpu
    if batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify():
        counts = [len(batch.input_ids) // batch.batch_size] * batch.batch_size
    return [0, *accumulate(counts)], batch.out_cache_loc.long()


def in_rows(rows: Callable[[], list[int]], change: Change) -> Change:
    """Return a function that applies `change` only to the rows that `rows()` returns."""

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        result, chosen = tensor.clone(), rows()
        result[chosen] = change(tensor[chosen])
        return result

    return changed
