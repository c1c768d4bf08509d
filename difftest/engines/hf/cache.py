"""Read a transformers model's cache, whether the cache class comes from the library or from the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from difftest.engines.hf.loading import accepts
from difftest.observe.wrapping import wrap
from difftest.trace.capture import CROSS_KINDS

_NAMES = ("cache", "past_key_values", "cache_params")
_STATES = {"conv": ("conv_states", "conv_cache"), "state": ("recurrent_states", "ssm_states")}


class RowWatch:
    """Hooks that capture keys and values as they enter the cache, since a sliding layer keeps only its window."""

    def __init__(self, seen: Callable[[int, dict[str, torch.Tensor]], None]) -> None:
        """Call `seen(layer, rows)` on each cache update, with the keys and the values by their kind of cache.

        Both tensors are [tokens, heads, width], or [frames, heads, width] for cross-attention.
        """
        self._seen = seen

    @contextmanager
    def over(self, model: torch.nn.Module) -> Iterator[None]:
        """Watch `model`. The model creates its cache itself, so the cache is found among the blocks' arguments."""
        blocks = [block for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for block in stack]
        hooks, watched = ExitStack(), set()

        def find_cache(module: Any, args: Any, kwargs: Any) -> None:
            for value in (*args, *kwargs.values()):
                is_cache = "cache" in type(value).__name__.lower() and callable(getattr(value, "update", None))
                if is_cache and id(value) not in watched:
                    watched.add(id(value))
                    own = getattr(value, "self_attention_cache", value)
                    hooks.callback(wrap(own, "update", partial(self._update, ("key", "value"))))
                    if (cross := getattr(value, "cross_attention_cache", None)) is not None:
                        hooks.callback(wrap(cross, "update", partial(self._update, CROSS_KINDS)))

        with hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(find_cache, with_kwargs=True))
            yield

    def _update(self, kinds: tuple[str, str], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (found := _rows_in(args, kwargs)) is not None:
            self._seen(found[0], {kind: rows[0].transpose(0, 1) for kind, rows in zip(kinds, found[1:], strict=True)})
        return original(*args, **kwargs)


class RowChange(RowWatch):
    """Hooks that replace keys and values as they enter the cache, so that attention reads the new ones."""

    def __init__(self, change: Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Cache `change(layer, keys, values)` on each update. All four tensors are [batch, heads, tokens, width]."""
        self._change = change

    def _update(self, kinds: tuple[str, str], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kinds == CROSS_KINDS or (found := _rows_in(args, kwargs)) is None:
            return original(*args, **kwargs)
        changed = dict(zip(map(id, found[1:]), self._change(*found), strict=True))
        return original(*(changed.get(id(v), v) for v in args), **{k: changed.get(id(v), v) for k, v in kwargs.items()})


def _rows_in(args: Any, kwargs: dict[str, Any]) -> tuple[int, torch.Tensor, torch.Tensor] | None:
    """Return the layer, keys and values among the arguments of a cache's `update`."""
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if torch.is_tensor(value) and value.ndim == 4]
    layer = next((value for value in values if type(value) is int), None)
    return (layer, tensors[0], tensors[1]) if len(tensors) == 2 and layer is not None else None


def cache_of(output: Mapping[str, Any]) -> Any:
    return next((output[name] for name in _NAMES if output.get(name) is not None), None)


def decode_inputs(model: Any, output: Mapping[str, Any], token: int, position: int) -> dict[str, Any]:
    """Return the model's keyword arguments for the decode step after the step that returned `output`."""
    inputs = {"input_ids": torch.tensor([[token]], device=model.device), "use_cache": True}
    inputs[next((name for name in _NAMES if accepts(model, name)), _NAMES[1])] = cache_of(output)
    if (encoded := output.get("encoder_last_hidden_state")) is not None:
        inputs |= {"decoder_input_ids": inputs.pop("input_ids"), "encoder_outputs": (encoded,)}
    if accepts(model, "cache_position"):
        inputs["cache_position"] = torch.tensor([position], device=model.device)
    return inputs


def states(cache: Any, layers: int) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Yield (layer, kind, copy of the state), without the batch axis. A conv state is [channels, kernel]."""
    per_layer = getattr(cache, "layers", None) or []
    for layer in range(layers):
        for kind, names in _STATES.items():
            for name in names:
                held = getattr(per_layer[layer], name, None) if layer < len(per_layer) else None
                if tensors := _tensors(held) or _tensors(_entry(getattr(cache, name, None), layer)):
                    yield layer, kind, torch.cat([tensor[0] for tensor in tensors]).cpu()
                    break


def _entry(held: Any, layer: int) -> Any:
    try:
        return None if held is None else held[layer]
    except LookupError:
        return None


def _tensors(held: Any) -> list[torch.Tensor]:
    values = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]
    return [value for value in values if torch.is_tensor(value) and value.numel()]
