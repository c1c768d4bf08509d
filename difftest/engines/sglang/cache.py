"""Read SGLang's K/V and state pools. No public API exposes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from difftest.checkpoint.rounding import FORMATS
from difftest.engines.sglang.quantised import cache_scale
from difftest.findings import Gap, Stage
from difftest.observe.caches import CacheLayout, CacheRead
from difftest.observe.wrapping import private_api
from difftest.trace.capture import CROSS_KINDS, CacheShape, Span
from difftest.trace.rounding import QuantisedCache, Rounding


class Caches(CacheLayout):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._runner = runner
        self._windows: dict[int, int] = {}
        """Attention layer -> how many earlier rows it can still read. A negative number means all of them."""
        self._numbers: dict[int, int] = {}
        """Attention layer -> its block's number. With an encoder, the pool numbers every attention module in turn."""
        self._cross: set[int] = set()
        self._scaled: dict[int, Any] = {}
        """Layer with an FP8 cache -> the module that has its scales."""
        with private_api("the cache", "sglang"):
            self._requests, self._pool = runner.req_to_token_pool, runner.token_to_kv_pool
            self._state_layers = list(getattr(self._requests, "mamba_map", None) or ())
            backend = getattr(runner.attn_backend, "full_attn_backend", runner.attn_backend)
            self.backend = type(backend).__name__
            self._add_attention_layers()
            self._add_state_layers()

    def read(
        self, slot: torch.Tensor, span: Span, wanted: Callable[[Span, int], bool], frames: int
    ) -> Iterator[CacheRead]:
        """Yield the rows and states of the request in `slot`, for each wanted layer.

        The request's first `frames` slots hold its encoder's output, and its tokens follow.
        """
        with private_api("the cache", "sglang"):
            for layer, window in (item for item in self._windows.items() if wanted(span, self._numbers[item[0]])):
                first = max(0, span.start - window) if window >= 0 else 0
                own = (
                    slice(frames)
                    if layer in self._cross
                    else slice(frames + first, frames + span.start + len(span.ids))
                )
                rows = self._requests.req_to_token[slot, own].long()
                if self._in_window_pool(layer):
                    rows = self._window_rows(rows)
                for kind, held in self._row_pools(layer).items():
                    yield CacheRead(self._numbers[layer], kind, self._decoded(layer, kind, held[rows]))
            if span.parents is None:
                yield from self._states(slot, [layer for layer in self._state_layers if wanted(span, layer)])

    def committed(self, slot: torch.Tensor) -> Iterator[CacheRead]:
        """Yield the states from which the request in `slot` starts a verify step."""
        with private_api("the states after a verify step", "sglang"):
            if getattr(getattr(self._requests, "mamba_pool", None), "replayssm_cache_base", None) is not None:
                raise NotImplementedError("the state is rebuilt from a log of inputs")
            yield from self._states(slot, self._state_layers)

    def _states(self, slot: torch.Tensor, layers: list[int]) -> Iterator[CacheRead]:
        for layer in layers:
            index = self._requests.get_mamba_indices(slot)
            yield from (CacheRead(layer, k, held[index], rows=False) for k, held in self._state_pools(layer).items())

    def _add_attention_layers(self) -> None:
        from sglang.srt.layers.radix_attention import RadixAttention

        model = self._runner.model
        # The transformers backend keeps its attention layers in a plain dict, outside the module tree.
        extra = [module for owner in model.modules() for module in vars(owner).get("attention_instances", {}).values()]
        for name, module in (*model.named_modules(), *(("", module) for module in extra)):
            # An MLA layer has two RadixAttention modules, and the one with a single K/V head reads the cache.
            if not isinstance(module, RadixAttention) or (self._runner.use_mla_backend and module.tp_k_head_num != 1):
                continue
            layer = module.layer_id
            if not self._number(name, module):
                continue
            pools = self._row_pools(layer)
            quantised = any(held.itemsize == 1 for held in pools.values())
            if quantised and (layer in self._cross or not self._is_plain_fp8(module, pools)):
                self.leave_out_quantised(name)
            elif any(held.ndim != 3 for held in pools.values()):
                self.gaps.append(Gap(stage=Stage.CACHE, reason="difftest does not know this K/V pool's layout."))
            elif layer not in self._windows:
                if quantised:
                    self._add_fp8(module, pools)
                window = module.sliding_window_size
                self._windows[layer] = 0 if window < 0 and self._in_window_pool(layer) else window
                for kind, held in pools.items():
                    expected = [module.tp_k_head_num, module.v_head_dim if kind == "value" else module.qk_head_dim]
                    self.shapes.append(
                        CacheShape(
                            layer=self._numbers[layer], kind=kind, allocated=[*held.shape[1:]], expected=expected
                        )
                    )

    def _number(self, name: str, module: Any) -> bool:
        """Note the block and the kind of an attention module. Return False for an encoder's, which keeps no cache."""
        self._numbers[module.layer_id] = module.layer_id
        if self._runner.model_config.is_encoder_decoder:
            if number := re.search(r"\.(\d+)\.", f".{name}."):
                self._numbers[module.layer_id] = int(number[1])
            self._cross |= {module.layer_id} if module.is_cross_attention else set()
        return bool(module.attn_type.name != "ENCODER_ONLY")

    def _is_plain_fp8(self, module: Any, pools: dict[str, torch.Tensor]) -> bool:
        """Return whether the pools hold one FP8 number for each value, with no scales among them or beside them."""
        keys = next(iter(pools.values()))
        by_block = getattr(self._runner, "kv_cache_dtype_str", None) == "mxfp8"
        is_fp8 = keys.dtype in FORMATS and keys.is_floating_point()
        return is_fp8 and not by_block and keys.shape[-1] == module.qk_head_dim

    def _add_fp8(self, module: Any, pools: dict[str, torch.Tensor]) -> None:
        rounding = Rounding(FORMATS[next(iter(pools.values())).dtype], static=True)
        scales = {kind: [cache_scale(module, kind)] for kind in pools}
        self.quantised.append(QuantisedCache(layer=self._numbers[module.layer_id], rounding=rounding, scales=scales))
        self._scaled[module.layer_id] = module

    def _decoded(self, layer: int, kind: str, rows: torch.Tensor) -> torch.Tensor:
        if layer not in self._scaled:
            return rows
        return (rows.float() * cache_scale(self._scaled[layer], kind)).to(self._runner.model_config.dtype)

    def _add_state_layers(self) -> None:
        expected: dict[tuple[int, str], list[int]] = {}
        for name, module in self._runner.model.named_modules():
            if number := re.search(r"\.(\d+)\.", f".{name}."):
                expected |= {(int(number[1]), kind): shape for kind, shape in _expected_states(module).items()}
        for layer in self._state_layers:
            for kind, held in self._state_pools(layer).items():
                allocated, wanted = [*held.shape[1:]], expected.get((layer, kind))
                if wanted and kind == "conv" and allocated[0] < allocated[-1]:
                    wanted = wanted[::-1]  # some pools keep the channels last
                self.shapes.append(CacheShape(layer=layer, kind=kind, allocated=allocated, expected=wanted))

    def _in_window_pool(self, layer: int) -> bool:
        return bool(getattr(self._pool, "layers_mapping", {}).get(layer, (0, False))[1])

    def _window_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if not hasattr(self._runner, "runner_ids"):  # before 1.0
            return self._pool.translate_loc_from_full_to_swa(rows).long()
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        return self._runner.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, rows)

    def _row_pools(self, layer: int) -> dict[str, torch.Tensor]:
        """Return the layer's pools by kind, each [slots, heads, width]."""
        kinds = CROSS_KINDS if layer in self._cross else ("key", "value")
        if not hasattr(self._pool, "layer_router"):  # before 1.0
            keys = self._pool.get_key_buffer(layer)
            latent = self._runner.use_mla_backend
            return {"latent": keys} if latent else {kinds[0]: keys, kinds[1]: self._pool.get_value_buffer(layer)}
        view = self._pool.layer_router.read(layer)
        return (
            {"latent": view.key()} if self._runner.use_mla_backend else {kinds[0]: view.key(), kinds[1]: view.value()}
        )

    def _state_pools(self, layer: int) -> dict[str, torch.Tensor]:
        held = self._requests.mamba_pool.mamba2_layer_cache(self._requests.mamba_map[layer])
        pools = {"conv": next(iter(held.conv), None), "state": held.temporal}
        return {kind: pool for kind, pool in pools.items() if pool is not None and pool.numel()}


def _expected_states(module: Any) -> dict[str, list[int]]:
    """Return the state shapes that the layer passes to its kernels. The pool may have been built with others."""
    if hasattr(module, "num_v_heads") and hasattr(module, "conv_weights"):
        shapes = {"state": [module.num_v_heads, module.head_v_dim, module.head_k_dim]}
        if torch.is_tensor(weight := module.conv_weights):
            shapes["conv"] = [len(weight), weight.shape[-1] - 1]
        return shapes
    if hasattr(module, "ssm_state_size") and hasattr(module, "head_dim") and hasattr(module, "conv1d"):
        weight = module.conv1d.weight
        return {
            "conv": [len(weight), weight.shape[-1] - 1],
            "state": [len(module.A), module.head_dim, module.ssm_state_size],
        }
    return {}
