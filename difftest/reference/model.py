"""The reference model of one case, in each dtype that its replays need."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from difftest.cpu.kernels import upcast
from difftest.engines.hf import encoding
from difftest.engines.hf.loading import Frontend, load_model
from difftest.engines.hf.lora import PeftAdapters
from difftest.engines.hf.recipe import Recipe
from difftest.observe.probe import apply_patch
from difftest.observe.wrapping import wrapped
from difftest.reference.offload import limit
from difftest.reference.offload.cache import Shelf, WeightCache
from difftest.reference.offload.linear import linear
from difftest.reference.offload.loader import reading
from difftest.reference.offload.placement import Placement
from difftest.reference.offload.store import WeightStore
from difftest.trace.plan import PlannedInput, PlanRequest

_ARGS_THAT_PREVENT_OFFLOAD = {"device_map", "quantization_config", "gguf_file"}
"""With any of these `args`, the weights are not plain parameters, and cannot be offloaded."""
_SMALL_PARAMETER = 1 / 2000
"""The share of the resident limit up to which a parameter stays in memory.

This covers norms, biases and convolutions, which may be passed to custom kernels that need an ordinary tensor.
"""


class ReferenceModel:
    """A case's transformers model. Each dtype is loaded once, and shared by all the replays of the case."""

    def __init__(self, request: PlanRequest, scratch: Path | None = None) -> None:
        torch.set_num_threads(request.threads)
        self.request, self.scratch = request, scratch
        self.frontend = Frontend(request.reference, request.trust_remote_code)
        self.adapters = PeftAdapters(request.adapters)
        self.missing: list[str] = []
        """The parameters that the checkpoint lacks, which transformers initialised at random."""
        self.passes: dict[Any, Any] = {}
        """The cache of passes without injection, which are the same for every engine. See `agreement.run_alone`."""
        self._resident_limit = limit.resident_limit()
        plain = _ARGS_THAT_PREVENT_OFFLOAD & request.args.keys()
        self.placement = Placement("memory") if plain else limit.placement_of(Path(request.reference))
        self.store: WeightStore | None = None
        """The store of offloaded weights, or None if the weights are ordinary parameters."""
        if self.placement.kind != "memory":
            print(self.placement)
            shelves = [Shelf(torch.device("cuda", index), room) for index, room in enumerate(self.placement.kept)]
            self.store = WeightStore(scratch, WeightCache(shelves, self.placement.layer, self._resident_limit))
        self._models: dict[str, Any] = {}

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(Path(self.request.reference), self.request.trust_remote_code)

    def processor_outputs(self, planned: PlannedInput) -> dict[str, Any]:
        """Return the processor's outputs for an input with media or token types, or else an empty dict."""
        if planned.token_types:
            return {"input_ids": torch.tensor([planned.ids]), "token_type_ids": torch.tensor([planned.token_types])}
        return encoding.with_media(planned, self.frontend) if planned.media else {}

    def adapter(self, name: str | None) -> AbstractContextManager[None]:
        """Return a context in which the models run with this LoRA adapter. Outside it, they are the base model."""
        return self.adapters.using(name)

    def with_models(self, models: dict[str, Any]) -> ReferenceModel:
        """Return a reference that runs `models`, by dtype. Their passes do not enter this one's cache."""
        other = copy.copy(self)
        other._models, other.passes = models, dict(self.passes)
        return other

    def model(self, dtype: str) -> Any:
        if dtype not in self._models:
            request, small = self.request, int(self._resident_limit * _SMALL_PARAMETER)
            with reading(Path(request.reference), self.store, small):
                model, self.missing = load_model(
                    request.reference, dtype, request.trust_remote_code, request.args, request.task
                )
            apply_patch(request.patch, model)
            self._models[dtype] = model
        self.adapters.attach(self._models[dtype])
        return self._models[dtype]


def upcasting(model: Any) -> AbstractContextManager[None]:
    """Return a context for a forward pass, which patches `F.linear` if the CPU lacks support for the model's dtype."""
    return wrapped(torch.nn.functional, "linear", linear) if model.dtype in upcast.SLOW_DTYPES else nullcontext()
