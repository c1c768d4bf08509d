"""Read what the engine's sampler was given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from difftest.observe.steering import steered
from difftest.reference.output.oracle import SamplerInput
from difftest.reference.output.speculation import on_path
from difftest.trace import records
from difftest.trace.sampling import OutputPlan, OutputRequest, Reply, SampledRow, SampledStep


class Recorded:
    def __init__(self, folder: Path, plan: OutputPlan) -> None:
        self._plan = plan
        self._rows: dict[str, list[tuple[Path, SampledStep, int]]] = defaultdict(list)
        for path in sorted(folder.glob("[0-9]*.safetensors")):
            with safe_open(path, "pt") as file:
                step = records.loads(file.metadata()["step"], SampledStep, path)
            for index, row in enumerate(step.rows):
                self._rows[row.id].append((path, step, index))

    def drop_rejected(self, replies: Mapping[str, Reply]) -> dict[str, list[SampledRow]]:
        """Forget the rows of drafts that the replies did not take. Return each sample's rows as they were before."""
        before = {sample: self.rows(sample) for sample in self._rows}
        for request in (request for request in self._plan.requests if request.name in replies):
            for completion in replies[request.name].completions:
                ids, rows = [*request.ids, *completion.tokens], self._rows[completion.id]
                rows[:] = [(path, step, index) for path, step, index in rows if on_path(step.rows[index], ids)]
        return before

    def rows(self, sample: str) -> list[SampledRow]:
        return [step.rows[index] for _, step, index in self._rows[sample]]

    def inputs(self, request: OutputRequest, sample: str, token: int) -> Iterator[SamplerInput]:
        """Yield each input from which output token `token` was sampled. A preempted request may have several."""
        for path, step, index in self._rows[sample]:
            row = step.rows[index]
            if step.width and row.start + len(row.ids) == len(request.ids) + token:
                tensors = _tensors(path, index, "logits", "drawn", "recomputed")
                if request.steering is not None:
                    logits = steered(request.steering, token, step.width, self._plan.special_tokens)
                    tensors["logits"] = logits.to(getattr(torch, step.dtype)).double().numpy()
                yield SamplerInput(**tensors)

    def prompt(self, sample: str) -> dict[int, np.ndarray]:
        """Return the recorded logits of the prompt, by position."""
        found: dict[int, np.ndarray] = {}
        for path, _, index in self._rows[sample]:
            if tensors := _tensors(path, index, "prompt", "positions"):
                found = dict(zip(map(int, tensors["positions"]), tensors["prompt"], strict=True)) | found
        return found


def _tensors(path: Path, index: int, *kinds: str) -> dict[str, np.ndarray]:
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        return {kind: file.get_tensor(key).double().numpy() for kind in kinds if (key := f"{kind}/{index}") in stored}
