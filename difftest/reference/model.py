"""The reference model of one case, in each dtype that its replays need."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.engines.hf.loading import Frontend, load_model
from difftest.observe.probe import apply_patch
from difftest.reference.offload import choice
from difftest.reference.offload.loader import paging
from difftest.reference.offload.store import Store
from difftest.trace.plan import PlannedInput, PlanRequest

_PLACED_BY_TRANSFORMERS = {"device_map", "quantization_config", "gguf_file"}
"""With one of these `args`, the weights are not plain parameters that could be paged."""
_SMALL_PARAMETER = 1 / 2000
"""Of the resident limit. Norms, biases and convolutions stay in memory, where any custom kernel can take them."""


class ReferenceModel:
    """Loads each dtype once, for all the replays of a case."""

    def __init__(self, request: PlanRequest, scratch: Path | None = None) -> None:
        torch.set_num_threads(request.threads)
        self.request = request
        self.frontend = Frontend(request.reference, request.trust_remote_code)
        self.missing: list[str] = []
        self.passes: dict[Any, Any] = {}
        """Its runs with nothing put in, which are the same for every engine."""
        size = choice.float32_bytes(Path(request.reference))
        self._resident_limit = choice.resident_limit()
        paged = size > self._resident_limit and not _PLACED_BY_TRANSFORMERS & request.args.keys()
        self.store = Store(scratch) if paged else None
        """None: the weights are in memory."""
        self._models: dict[str, Any] = {}

    def encode_images(self, planned: PlannedInput) -> dict[str, Any]:
        return encoding.with_images(planned, self.frontend) if planned.images else {}

    def model(self, dtype: str) -> Any:
        if dtype not in self._models:
            request, small = self.request, int(self._resident_limit * _SMALL_PARAMETER)
            with nullcontext() if self.store is None else paging(self.store, small):
                model, self.missing = load_model(request.reference, dtype, request.trust_remote_code, request.args)
            apply_patch(request.patch, model)
            self._models[dtype] = model
        return self._models[dtype]
