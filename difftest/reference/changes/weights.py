"""Replace parameters of the reference with what the engine holds in their place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from difftest.engines.hf import cache, encoding
from difftest.observe import changed_values
from difftest.observe.provenance import Fingerprint
from difftest.trace.capture import Capture
from difftest.trace.changes import Change
from difftest.trace.plan import Plan

KINDS = ("zero", "embedding", "round", "values")
_TOKENS = [3, 4, 5]


def apply(stack: ExitStack, models: dict[str, Any], change: Change, capture: Capture) -> bool:
    """Make the change in the model of each dtype until `stack` closes, and return whether that was possible."""
    exact = models["float32"]
    if (old := _tensor(exact, change.target)) is None or (new := _changed(exact, old, change, capture)) is None:
        return False
    for model in models.values():
        _swap(stack, model, change.target, new)
    return True


def _changed(model: Any, old: torch.Tensor, change: Change, capture: Capture) -> torch.Tensor | None:
    if change.kind == "zero":
        return torch.zeros(old.shape, device=old.device)
    if change.kind == "round":
        return old.to(getattr(torch, change.value)) if old.is_floating_point() else None
    if change.kind == "embedding":
        embeddings: torch.Tensor = model.get_input_embeddings().weight.detach()
        return embeddings if embeddings.shape == old.shape else None
    pieces = changed_values.read(capture.root, change.holder)
    if not pieces:
        return None
    new = torch.empty(old.shape, dtype=old.dtype, device=old.device).copy_(old)
    places = [_place_of(new, values, checksum) for values, checksum in pieces]
    for place, (values, _) in zip(places, pieces, strict=True):
        if place is None:
            return None
        place.copy_(values.reshape(place.shape))
    return new


def _place_of(parameter: torch.Tensor, values: torch.Tensor, checksum: int) -> torch.Tensor | None:
    """Return the only part of `parameter` that has the checksum that the engine's `values` had when they were loaded.

    The part may be one of several stacked experts, a rank's shard, or transposed.
    """
    count, rest = divmod(parameter.numel(), values.numel())
    for parts in () if rest else _divisions(parameter, count):
        if found := [part for part in parts if Fingerprint.of(part.to(values.dtype)).checksum == checksum]:
            return found[0] if len(found) == 1 else None
    return None


def _divisions(parameter: torch.Tensor, count: int) -> Iterator[tuple[torch.Tensor, ...]]:
    yield parameter.view(count, -1).unbind()
    if parameter.ndim == 2:
        yield from (parameter.chunk(count, 1), parameter.T.chunk(count, 0), parameter.T.chunk(count, 1))


def _tensor(model: Any, name: str) -> torch.Tensor | None:
    owner, _, leaf = name.rpartition(".")
    found = getattr(dict(model.named_modules()).get(owner), leaf, None)
    return found.detach() if torch.is_tensor(found) else None


def _swap(stack: ExitStack, model: Any, name: str, new: torch.Tensor) -> None:
    """Put `new` in place of the parameter or buffer `name`, and of any that is tied to it."""
    owner, _, leaf = name.rpartition(".")
    old = getattr(model.get_submodule(owner), leaf)
    new = new.to(old.dtype)
    for held in (held for module in model.modules() for held in (module._parameters, module._buffers)):
        for key in [key for key, value in held.items() if value is old]:
            held[key] = new
            stack.callback(held.__setitem__, key, old)


def caches_reached(model: Any, plan: Plan, parameters: list[str]) -> dict[str, list[str]]:
    """Return the kinds of its own layer's cache that change when each parameter does.

    Parameters whose names differ only in their numbers are measured once.
    """
    before, by_role, reached = _caches(model, plan), dict[str, list[str]](), {}
    for name in parameters:
        point, old = plan.point_of(name), _tensor(model, name)
        if point is None or old is None or not old.is_floating_point():
            continue
        if (role := re.sub(r"\d+", "*", name)) not in by_role:
            noise = torch.rand(old.shape, generator=torch.Generator().manual_seed(0)).to(old.device)
            with ExitStack() as stack:
                _swap(stack, model, name, old + noise)
                after = _caches(model, plan)
            own = (key for key in before if key[0] == point.layer)
            by_role[role] = [kind for layer, kind in own if not torch.equal(before[layer, kind], after[layer, kind])]
        reached[name] = by_role[role]
    return reached


def _caches(model: Any, plan: Plan) -> dict[tuple[int, str], torch.Tensor]:
    """Run a few tokens, and return every cache by its layer and kind."""
    found: dict[tuple[int, str], torch.Tensor] = {}

    def seen(layer: int, rows: dict[str, torch.Tensor]) -> None:
        found.update({(layer, kind): values.clone() for kind, values in rows.items()})
        if "key" in rows:
            found[layer, "latent"] = torch.cat([values.flatten() for values in rows.values()])

    with torch.no_grad(), cache.RowWatch(seen).over(model):
        output = model(**encoding.model_inputs(_TOKENS, {}, model))
    return found | {
        (layer, kind): state for layer, kind, state in cache.states(cache.cache_of(output), plan.layers or 0)
    }
