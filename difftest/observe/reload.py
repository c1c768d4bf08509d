"""Record a live weight update in one rank: where each tensor went, and what the model holds afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.files import headers
from difftest.observe import crash, progress
from difftest.observe.probe import Probe
from difftest.observe.provenance import Fingerprint, Provenance
from difftest.observe.steps import dtype_name
from difftest.observe.weights import held_tensors
from difftest.observe.wrapping import wrapped
from difftest.trace import records
from difftest.trace.reload import Delivered, Held

_HELPERS = ("quant_method", "scheme", "impl")
"""The attributes of a module that are not modules, and in which engines keep what they derive from its weights."""
_CACHE = "kv_cache"


@contextmanager
def updating(probe: Probe) -> Iterator[None]:
    """Track the weights that are loaded into the model in this block.

    The block must include the engine's repacking: an engine may load into temporary tensors, and copy those in last.
    """
    model, provenance = probe.model, Provenance(probe.model)
    total = len(headers(Path(probe.launch.reload or probe.launch.model)))

    def load_weights(original: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
        return original(provenance.follow(progress.counted("updating", weights, total)), *args, **kwargs)

    crash.crash_context.during, crash.crash_context.module = "load", None
    with crash.reported(), wrapped(model, "load_weights", load_weights), provenance.watching():
        yield
    reached: dict[str, list[str]] = {name: [] for name in provenance.arrivals}
    for name, tensor in held_tensors(model):
        for source in provenance.sources(tensor):
            reached[source].append(name)
    records.write(probe.root / f"update-{probe.rank}.json", Delivered(parameters=reached))


def list_tensors(probe: Probe, plan: Any, aligned: Any, folder: str) -> Callable[[], None]:
    """Write a checksum of every tensor of the model. This is a `Job.extension`."""
    held = Held(rank=probe.rank, buffers=[name for name, _ in probe.model.named_buffers(remove_duplicate=False)])
    known: dict[Any, str] = {}
    for name, value in _state(probe.model):
        if isinstance(value, float):
            held.checksums[name] = repr(value)
        elif value.layout == torch.strided and not value.is_meta and value.numel():
            progress.beat()
            place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if place not in known:  # tied weights and rotary tables have several names
                known[place] = f"{dtype_name(value)} {[*value.shape]} {Fingerprint.of(value).checksum:08x}"
            held.checksums[name] = known[place]
            held.parameters += [name] * isinstance(value, torch.nn.Parameter)
    records.write(Path(folder, f"tensors-{probe.rank}.json"), held)
    return lambda: None


def _state(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor | float]]:
    """Yield everything that may be derived from a weight. That includes floats, since a scale may be kept as one."""
    for prefix, module in model.named_modules():
        values = {**vars(module), "_parameters": None, "_buffers": None, **module._parameters, **module._buffers}
        for helper in _HELPERS:
            values |= {f"{helper}.{key}": item for key, item in getattr(values.get(helper), "__dict__", {}).items()}
        for name, value in values.items():
            parts = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            items = {f"{name}.{key}": item for key, item in parts.items()} if isinstance(parts, dict) else {}
            for key, item in (items or {name: value}).items():
                if isinstance(item, torch.Tensor | float) and _CACHE not in key.split("."):
                    yield f"{prefix}.{key}".lstrip("."), item
