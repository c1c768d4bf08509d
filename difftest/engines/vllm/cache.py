"""Read vLLM's paged caches and states. No public API exposes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from difftest.engines.vllm.quantised import CacheCoding
from difftest.findings import Gap, Stage
from difftest.observe.caches import CacheLayout, CacheRead
from difftest.observe.wrapping import private_api
from difftest.trace.capture import CROSS_KINDS, CacheShape, Span

_NULL_BLOCK = 0


@dataclass(frozen=True)
class _Layer:
    number: int
    module: Any
    table: int
    """The index of the layer's block table."""
    group: Any
    """The attention group, which knows the kernel's block size."""
    widths: dict[str, int]
    """Kind -> its width within a cache row. Empty for a layer that holds states."""
    coding: CacheCoding | None = None


class Caches(CacheLayout):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._layers: list[_Layer] = []
        self._runner = runner
        with private_api("the cache", "vllm"):
            self._dtype = runner.vllm_config.model_config.dtype
            modules = runner.vllm_config.compilation_config.static_forward_context
            names = {id(module): name for name, module in runner.get_model().named_modules()}
            drafter = getattr(getattr(runner, "speculator", None), "draft_attn_layer_names", ())
            self._drafts = runner.vllm_config.num_speculative_tokens if runner.vllm_config.speculative_config else 0
            groups = [(table, group) for table, groups in enumerate(runner.attn_groups) for group in groups]
            self.backend = ", ".join(sorted({group.backend.get_name() for _, group in groups})) or None
            for table, group in groups:
                for name in (name for name in group.layer_names if name not in drafter):
                    self._add(names.get(id(modules[name]), name), modules[name], table, group)

    def read(self, tables: Any, index: int, span: Span, wanted: Callable[[Span, int], bool]) -> Iterator[CacheRead]:
        """Yield the rows and states of the batch's request `index`, for each wanted layer."""
        with private_api("the cache", "vllm"):
            for layer in (layer for layer in self._layers if wanted(span, layer.number)):
                table = tables[layer.table][index : index + 1]
                if CROSS_KINDS[0] in layer.widths:
                    frames = int(self._runner.model_state.encoder_seq_lens_gpu[index])
                    yield from _rows(layer, table, 0, frames)
                elif layer.widths:
                    yield from _rows(layer, table, span.start, span.start + len(span.ids))
                elif span.parents is None:
                    yield from _states(layer, table[0], span, self._drafts)

    def committed(self, tables: Any, index: int, span: Span, slot: int) -> Iterator[CacheRead]:
        """Yield the states from which the batch's request `index`, in `slot`, starts a verify step."""
        with private_api("the states after a verify step", "vllm"):
            config = self._runner.vllm_config.cache_config
            for layer in (layer for layer in self._layers if not layer.widths):
                if getattr(config, "use_replayssm", False) or getattr(config, "use_kda_recoverssm", False):
                    raise NotImplementedError("the state is rebuilt from a log of inputs")
                accepted = int(self._runner.model_state.num_accepted_tokens_gpu[slot]) - 1
                yield from _states(layer, tables[layer.table][index], span, self._drafts, accepted)

    def _add(self, path: str, module: Any, table: int, group: Any) -> None:
        number = re.search(r"\.(\d+)\.", f".{path}.")  # the number in a cache's name may exceed the last layer's
        held, widths = module.kv_cache, _widths(module)
        coding = None if CROSS_KINDS[0] in widths else CacheCoding.of(module, widths, self._dtype)
        if number and hasattr(module, "get_state_shape"):
            for kind, state, shape in zip(_state_kinds(held), held, module.get_state_shape(), strict=False):
                self.shapes.append(
                    CacheShape(layer=int(number[1]), kind=kind, allocated=[*state.shape[1:]], expected=[*shape])
                )
        elif number and widths and (coding or (held.dtype.is_floating_point and held.itemsize > 1)):
            heads = 1 if held.ndim == 3 else held.shape[1]
            spare = 0 if coding else held.shape[-1] - sum(widths.values())
            self.quantised += [coding.described(int(number[1]))] if coding else []
            for kind, width in widths.items():
                expected = [1 if kind == "latent" else module.num_kv_heads, width]
                allocated = [heads, width + spare // len(widths)]
                self.shapes.append(CacheShape(layer=int(number[1]), kind=kind, allocated=allocated, expected=expected))
        elif widths:
            self.leave_out_quantised(path)
            return
        else:
            self.gaps.append(Gap(stage=Stage.CACHE, reason=f"difftest cannot read a {type(module).__name__} cache."))
            return
        self._layers.append(_Layer(int(number[1]), module, table, group, widths, coding))


def _widths(module: Any) -> dict[str, int]:
    if hasattr(module, "get_state_shape") or not hasattr(module, "head_size"):
        return {}
    if hasattr(module, "kv_lora_rank"):
        return {"latent": module.head_size}
    if getattr(module, "attn_type", None) == "encoder_decoder":
        return dict.fromkeys(CROSS_KINDS, module.head_size)
    return {"key": module.head_size, "value": getattr(module, "head_size_v", None) or module.head_size}


def _state_kinds(states: tuple[torch.Tensor, ...]) -> list[str]:
    return ["state"] if len(states) == 1 and states[0].ndim > 3 else ["conv", "state"]


def _rows(layer: _Layer, table: torch.Tensor, start: int, end: int) -> Iterator[CacheRead]:
    held = layer.module.kv_cache  # [blocks, heads, tokens, K|V], with any strides; MLA has no head axis
    held = held[:, None] if held.ndim == 3 else held
    window = getattr(layer.module, "sliding_window", None)
    first = max(0, start - window + 1) if window else 0
    if chunk := getattr(layer.module, "attention_chunk_size", None):
        first = start - start % chunk  # the blocks of earlier chunks are freed
    positions = torch.arange(first, end, device=table.device)
    # Blocks that have left the sliding window are freed, and replaced by the null block in the table.
    live = table[0, positions // layer.group.kv_cache_spec.block_size] != _NULL_BLOCK
    positions = positions[len(live) - int(live.flip(0).cumprod(0).sum()) :]
    # The table indexes the cache manager's blocks, and the tensor is laid out in the kernel's. The conversion reuses
    # one of the runner's buffers, which is safe: the step is done with it, and the next step refills it.
    if getattr(layer.group, "kernel_block_size", None):
        table = layer.group.map_to_kernel_block_table(table)
    size = held.shape[2]
    rows = held[table[0, positions // size].long(), :, positions % size]
    parts = layer.coding.decoded(rows) if layer.coding else rows.split([*layer.widths.values()], -1)
    for kind, values in zip(layer.widths, parts, strict=True):
        yield CacheRead(layer.number, kind, values)


def _states(layer: _Layer, table: torch.Tensor, span: Span, drafts: int, accepted: int = 0) -> Iterator[CacheRead]:
    """Yield the states after `accepted` drafts. Each of `drafts` has its own block, and a column of the conv state."""
    column = (span.start + len(span.ids) - 1) // layer.group.kv_cache_spec.block_size
    for kind, state in zip(_state_kinds(layer.module.kv_cache), layer.module.kv_cache, strict=False):
        held = state[table[column if kind == "conv" else column + accepted]]
        if kind == "conv" and min(held.shape) > drafts > 0:
            axis = held.shape.index(min(held.shape))
            held = held.narrow(axis, accepted, held.shape[axis] - drafts)
        yield CacheRead(layer.number, kind, held, rows=False)
