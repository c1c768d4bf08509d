"""LoRA in vLLM: its arguments and requests, and the hooks that read its slots. It has no public view of those."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from difftest.errors import Unreadable
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.lora import Role

if TYPE_CHECKING:
    from difftest.observe.lora import Pairs, Slot
    from difftest.observe.probe import Probe

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `max_lora_rank` takes."""
_ROLES: dict[str, Role] = {"VocabParallelEmbeddingWithLoRA": "embedding", "LogitsProcessorWithLoRA": "head"}
_OFF = "vLLM leaves these out unless {} is set in its args."


def arguments(launch: Launch) -> dict[str, Any]:
    """Return the arguments that make room for the launch's adapters. Everything else about LoRA keeps its default."""
    # A setup that turns LoRA on itself is tested with its own limits, since its server would run with those.
    if not (count := len(launch.adapters)) or "enable_lora" in launch.args:
        return {}
    rank = max(adapter.rank for adapter in launch.adapters)
    # From three adapters on there is a slot too few, so that one is evicted and loaded again.
    slots = launch.args.get("max_loras") or (count if count < 3 else count - 1)
    return {
        "enable_lora": True,
        "max_lora_rank": next((size for size in _RANKS if size >= rank), _RANKS[-1]),
        "max_loras": min(slots, launch.args.get("max_cpu_loras") or slots),
        "max_cpu_loras": max(count, slots),
    }


def requests(launch: Launch) -> dict[str | None, Any]:
    """Return the `LoRARequest` for each adapter's name, and None for the base model."""
    from vllm.lora.request import LoRARequest

    numbered = enumerate(launch.adapters, start=1)
    return {None: None} | {adapter.name: LoRARequest(adapter.name, n, adapter.folder) for n, adapter in numbered}


def install(probe: Probe, runner: Any) -> None:
    """Measure each adapter when it first runs in a slot."""
    from difftest.observe.lora import AdapterAudit

    if not probe.launch.adapters or runner.lora_config is None:
        return
    config, manager = runner.lora_config, runner.lora_manager._adapter_manager
    advice = {"tower": "" if config.enable_tower_connector_lora else _OFF.format("enable_tower_connector_lora")}
    if config.target_modules is not None:
        advice |= dict.fromkeys(("linear", "embedding", "head"), "vLLM applies only its lora_target_modules.")
    elif not getattr(config, "enable_embedding_modules", True):
        advice |= dict.fromkeys(("embedding", "head"), _OFF.format("enable_lora_embedding_modules"))
    audit = AdapterAudit(probe, advice)

    def set_active_adapters(original: Any, active: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(active, *args, **kwargs)
        with private_api("the adapters' slots", "vllm"):
            for request in filter(None, active):
                index = manager.lora_index_to_id.index(request.lora_int_id)
                audit.running(request.lora_name, index, partial(_slots, manager, index))
        return result

    wrap(runner.lora_manager, "set_active_adapters", set_active_adapters)


def _slots(manager: Any, index: int) -> Iterator[Slot]:
    from difftest.observe.lora import Slot

    for name, layer in manager.modules.items():
        role = _ROLES.get(type(layer).__name__, "linear")
        yield Slot(name, role, partial(_read, layer, role, index))


def _read(layer: Any, role: Role, index: int) -> Pairs:
    """Return a slot's matrices. vLLM has already multiplied B by the adapter's scale, and by an embedding's own."""
    with private_api("an adapter's matrices", "vllm"):
        a, b = layer.lora_a_stacked, layer.lora_b_stacked
        if role == "embedding":
            scale = getattr(layer.base_layer, "embed_scale", None)
            return [(a[index].T, b[index, 0] if scale is None else b[index, 0].float() / scale)]
        parts = [(a, b)] if role == "head" else zip(a, b, strict=True)
        pairs = [(one[index, 0], other[index, 0]) for one, other in parts]
    if role == "linear" and layer.lora_config.fully_sharded_loras and layer.tp_size > 1:
        raise Unreadable("With fully_sharded_loras, no rank holds a whole update.")
    return pairs


def logits_of(runner: Any, model: Any, hidden: Any, rows: Any) -> Any:
    """Return the logits of some `rows` of a step's hidden states, each with its own request's adapter."""
    with _head_takes(runner, rows):
        return model.compute_logits(hidden[rows.to(hidden.device)])


@contextmanager
def _head_takes(runner: Any, rows: Any) -> Iterator[None]:
    """Tell the head's LoRA layer which adapter each of `rows` has. It otherwise expects the sampler's rows."""
    with private_api("the head's adapters", "vllm"):
        manager = runner.lora_manager._adapter_manager if runner.lora_config is not None else None
        adapted = manager is not None and any(_ROLES.get(type(m).__name__) == "head" for m in manager.modules.values())
        mapping = manager._last_mapping if manager is not None and adapted else None
    if manager is None or mapping is None:
        yield
        return
    by_row = [mapping.index_mapping[row] for row in rows.tolist()]
    manager.set_adapter_mapping(dataclasses.replace(mapping, prompt_mapping=by_row))
    try:
        yield
    finally:
        manager.set_adapter_mapping(mapping)
