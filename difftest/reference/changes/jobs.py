"""The jobs that the driver calls to replay a capture with a changed reference."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from difftest.observe.calls import activations_in
from difftest.reference import replay
from difftest.reference.changes import config_keys, settings, weights
from difftest.reference.changes.attempt import attempt
from difftest.reference.jobs import reference_in
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.changes import Change
from difftest.trace.plan import Plan


def measure(
    folder: str, plan: str, root: str, job: str, released: list[str], changes: list[Any], out: str
) -> list[str]:
    """Replay a capture with the `changes` that can be made, and return their ids. If any can, write `out`."""
    reference, capture = reference_in(folder), Capture(Path(root), job)
    planned, wanted = records.read(Path(plan), Plan), records.build(list[Change], changes)
    models = {dtype: reference.model(dtype) for dtype in dict.fromkeys(("float32", planned.dtype))}
    made = [change for change in wanted if change.kind == "key"]
    if made:
        models = {dtype: config_keys.without(model, [key.target for key in made]) for dtype, model in models.items()}
    with ExitStack() as stack:
        for change in settings.feasible(models["float32"], planned, [c for c in wanted if c.kind == "setting"]):
            for model in models.values():
                settings.apply(stack, model, planned, change)
            made.append(change)
        for change in (change for change in wanted if change.kind in weights.KINDS):
            if weights.apply(stack, models, change, capture):
                made.append(change)
        for change in (change for change in wanted if change.kind == "skip"):
            for model in models.values():
                module = model.get_submodule(change.target)
                stack.enter_context(module.register_forward_hook(_input_as_output, with_kwargs=True, prepend=True))
            made.append(change)
        for change in (change for change in wanted if change.kind == "lora"):
            stack.enter_context(reference.adapters.scaled(change.holder, change.target, change.value))
            made.append(change)
        if not made:
            return []
        with attempt():
            records.write(Path(out), replay.measure(reference.with_models(models), planned, capture, set(released)))
            return [change.id for change in made]
    return []


def _input_as_output(module: Any, args: Any, kwargs: Any, output: Any) -> Any:
    given = activations_in(args, kwargs)[0].clone()
    return (given, *output[1:]) if isinstance(output, tuple) else given


def key_effects(folder: str, plan: str, keys: list[str], outputs_differ: bool) -> list[dict[str, Any]]:
    """Return an `UnreadKey` for each of the config's `keys` that only a replay without it can check."""
    found = (_key_effects(folder, plan).of(key, outputs_differ=outputs_differ) for key in keys)
    return [asdict(unread) for unread in found if unread]


@lru_cache(maxsize=1)
def _key_effects(folder: str, plan: str) -> config_keys.KeyEffects:
    return config_keys.KeyEffects(reference_in(folder).model("float32"), records.read(Path(plan), Plan))


def caches_reached(folder: str, plan: str, parameters: list[str]) -> dict[str, list[str]]:
    """Return, for each parameter for which it can be measured, the kinds of its layer's cache that depend on it."""
    with attempt():
        planned = records.read(Path(plan), Plan)
        return weights.caches_reached(reference_in(folder).model("float32"), planned, parameters)
    return {}
