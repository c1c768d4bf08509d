"""Read the arguments that each layer passes to transformers' attention interface, and its mask's window."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch

from difftest.observe.wrapping import wrapped
from difftest.trace.settings import Setting, Settings

_LONGEST = 1 << 20


class AttentionWatch:
    """Hooks that record each attention layer's heads, scale, soft cap and mask during a forward pass."""

    subject = "the attention's settings"

    def __init__(self, parts: dict[str, Any], max_positions: int | None) -> None:
        self._points = {id(inner): point for point, module in parts.items() for inner in module.modules()}
        self._seen = Settings()
        self._masks: dict[str, Any] = {}
        self._rules: list[tuple[Any, Callable[..., torch.Tensor]]] = []
        """Each mask that was built, and the function of (batch, head, query, key) that it was built from."""
        self._visible = cache(partial(_visible, min(max_positions or _LONGEST, _LONGEST)))

    def install(self, stack: ExitStack) -> None:
        from transformers.masking_utils import AttentionMaskInterface
        from transformers.modeling_utils import AttentionInterface

        def spying(spy: Callable[..., Any], look_up: Any, *args: Any, **kwargs: Any) -> Any:
            return partial(spy, look_up(*args, **kwargs))

        stack.enter_context(wrapped(AttentionInterface, "get_interface", partial(spying, self._attend)))
        stack.enter_context(wrapped(AttentionMaskInterface, "__getitem__", partial(spying, self._build_mask)))

    def _build_mask(self, build: Any, *args: Any, **kwargs: Any) -> Any:
        # Such a short pass would otherwise get None for every mask, and the layers' masks could not be told apart.
        mask = build(*args, **kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        if mask is not None and "mask_function" in kwargs:
            self._rules.append((mask, kwargs["mask_function"]))
        return mask

    def _attend(self, attend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | kwargs
        if (point := self._points.get(id(module))) and "query" in given and "key" in given:
            query, key = given["query"], given["key"]  # [batch, heads, tokens, head_dim]
            scale = float(given.get("scaling") or query.shape[-1] ** -0.5)
            caps = "sdpa" not in getattr(attend, "__name__", "")
            self._seen.put(point, Setting.HEADS, [query.shape[1], key.shape[1]])
            self._seen.put(point, Setting.HEAD_SIZE, query.shape[-1])
            # If transformers has scaled the queries already, an engine may pass its kernel either number.
            if scale != 1 or getattr(module, "scaling", 1) == 1:
                self._seen.put(point, Setting.SCALE, scale)
            self._seen.put(point, Setting.SOFT_CAP, (caps and given.get("softcap")) or None)
            scores = query[:, 0].float() @ key[:, 0].float().mT * scale
            self._seen.magnitudes[point] = dict.fromkeys(
                (Setting.SCALE, Setting.SOFT_CAP), scores.square().mean().sqrt().item()
            )
            self._masks[point] = given.get("attention_mask")
        return attend(module, *args, **kwargs)

    def report(self, settings: Settings, point: str) -> None:
        if point not in self._masks:
            return
        settings.values.setdefault(point, {}).update(self._seen.values[point])
        settings.magnitudes.setdefault(point, {}).update(self._seen.magnitudes[point])
        found = next(((mask, rule) for mask, rule in self._rules if mask is self._masks[point]), None)
        before, last, length = self._visible(found[1], found[0].device) if found else (0, 0, 0)
        if found and last == length and before in (length - 1, length):
            settings.put(point, Setting.WINDOW, None)
        elif found and before == last < length:
            settings.put(point, Setting.WINDOW, last)
        else:
            settings.unread.setdefault(point, []).append("Its mask is neither plainly causal nor a sliding window.")


def _visible(length: int, rule: Callable[..., torch.Tensor], device: torch.device) -> tuple[int, int, int]:
    """Return how many keys each of the last two tokens attends to in a sequence of `length`, and that length."""
    keys = torch.arange(length, device=device)
    before, last = (int(rule(keys[0], keys[0], query, keys).expand(length).sum()) for query in keys[-2:])
    return before, last, length
