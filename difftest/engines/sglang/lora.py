"""LoRA in SGLang: its arguments, and the hooks that read its slots. It has no public view of those."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from difftest.errors import Unreadable
from difftest.observe.crash import crash_context
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch

if TYPE_CHECKING:
    from difftest.observe.lora import Pairs, Slot
    from difftest.observe.probe import Probe

_FEWEST_EVICTED, _DEFAULT_SLOTS = 3, 8


def arguments(launch: Launch) -> dict[str, Any]:
    """Return the arguments that load the launch's adapters. Everything else about LoRA keeps its default."""
    if not (paths := {adapter.name: adapter.folder for adapter in launch.adapters}):
        return {}
    chosen: dict[str, Any] = {"enable_lora": True, "lora_paths": paths}
    # The base model takes a slot too. So from three adapters on there is one too few, and an adapter is evicted.
    if _FEWEST_EVICTED <= len(paths) < _DEFAULT_SLOTS and not any("lora" in name for name in launch.args):
        from sglang.srt.server_args import ServerArgs

        renamed = "max_device_loras" in inspect.signature(ServerArgs).parameters
        chosen["max_device_loras" if renamed else "max_loras_per_batch"] = len(paths)
    return chosen


def install(probe: Probe, runner: Any) -> None:
    """Measure each adapter when it first runs in a slot. Call this once the runner has its LoRA manager."""
    from difftest.observe.lora import AdapterAudit

    if not probe.launch.adapters or (manager := getattr(runner, "lora_manager", None)) is None:
        return
    audit = AdapterAudit(probe, {"copy": 'SGLang does not load "modules_to_save".'})

    def prepare_lora_batch(original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(batch, *args, **kwargs)
        with private_api("the adapters' slots", "sglang"):
            for uid in dict.fromkeys(filter(None, batch.lora_ids)):
                index = manager.memory_pool.get_buffer_id(uid)
                audit.running(manager.lora_refs[uid].lora_name, index, partial(_slots, manager, uid, index))
        return result

    def fetch_new_loras(original: Any, uids: Any, *args: Any, **kwargs: Any) -> Any:
        # An adapter is copied to its slot for its first request. A failure there stops an engine that is serving.
        if any(uids):
            crash_context.during = "run"
        try:
            return original(uids, *args, **kwargs)
        except Exception as error:
            _forget_modules(error)
            raise

    wrap(manager, "fetch_new_loras", fetch_new_loras)
    wrap(manager, "prepare_lora_batch", prepare_lora_batch)


def _forget_modules(error: Exception) -> None:
    """Clear the loader's frames that refer to a module. One is left over from an earlier loop, and would be blamed."""
    import torch

    for frame, _ in [*traceback.walk_tb(error.__traceback__)][1:]:
        if any(isinstance(value, torch.nn.Module) for value in frame.f_locals.values()):
            frame.clear()


def _slots(manager: Any, uid: str, index: int) -> Iterator[Slot]:
    from sglang.srt.lora.utils import LoRAType, get_target_module_name

    from difftest.observe.lora import Slot

    pool, adapter = manager.memory_pool, manager.loras[uid]

    def read(layer: Any, buffer: Callable[[Any], Any]) -> Pairs:
        """Return a slot's matrices. A fused layer stacks its parts' A along the rank, and their B along the outputs."""
        with private_api("an adapter's matrices", "sglang"):
            a, b, bounds = buffer(LoRAType.LORA_A)[index], buffer(LoRAType.LORA_B)[index], layer.lora_offsets
            rank, most = adapter.config.r, b.shape[-1]
            if a.ndim != 2 or len(a) != most * (len(bounds) - 1):
                raise Unreadable("The engine holds its matrices in an unknown layout.")
            stride = most if pool.max_rank_spaced_layout else rank
            return [
                (a[part * stride : part * stride + rank], b[start:stop, :rank].float() * adapter.scaling)
                for part, (start, stop) in enumerate(pairwise(bounds))
            ]

    def in_layer(name: str, number: int, kind: Any) -> Any:
        return pool.get_tensor(get_target_module_name(name, pool.target_modules), number, kind)

    for number, layers in enumerate(manager.lora_modules):
        for name, layer in layers.items():
            yield Slot(name, "linear", partial(read, layer, partial(in_layer, name, number)))
    for name, layer in (("embed_tokens", manager.embed_tokens_module), ("lm_head", manager.lm_head_module)):
        if layer is not None:
            buffer = partial(pool.get_embedding_tensor, name)
            yield Slot(name, "head" if name == "lm_head" else "embedding", partial(read, layer, buffer))


def logits_by_row(given: dict[str, Any], logits: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function from rows of a step to their logits, each with its own request's adapter.

    `given` holds the arguments of the logits processor, and `logits` runs the head on hidden states. A head with
    adapters takes either the sampler's rows or all the step's.
    """
    backend = getattr(given.get("lm_head"), "lora_backend", None)

    def of_rows(rows: Any) -> Any:
        with private_api("the hidden states", "sglang"):
            hidden = given["hidden_states"]
        rows = rows.to(hidden.device)
        return logits(hidden[rows]) if backend is None else of_every_row()[rows]

    @cache
    def of_every_row() -> Any:
        with ExitStack() as stack:
            for name in ("lm_head_batch_info", "lm_head_pass_batch_infos"):
                stack.callback(setattr, backend, name, getattr(backend, name))
                setattr(backend, name, None)
            return logits(given["hidden_states"])

    return of_rows
