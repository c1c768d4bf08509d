"""Record what one rank's sampler is given for the output stage's requests, and steer those that ask for it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file

from difftest.observe.steering import steered
from difftest.observe.steps import dtype_name, snapshot
from difftest.trace import records, sampling
from difftest.trace.sampling import OutputPlan, OutputRequest, SampledRow, SampledStep
from difftest.trace.speculation import path_to

_REQUEST = re.compile(sampling.ID_PREFIX + r"(\d+)")
_PROMPT_ROWS = 32
"""The most rows of one prompt whose logits are recorded in one step."""
_OVERRUN = 4
"""The tokens past `max_tokens` that show a request is not being stopped. A scheduler may run a step or two ahead."""
_MAX_REPEATS = 32
"""The number of times that one token may be sampled anew, as after a preemption."""


def is_output_request(request_id: str) -> bool:
    return sampling.ID_PREFIX in request_id


def sampled_rows(request: str, end: int, ids: list[int], parents: list[int] | None) -> list[SampledRow]:
    """Return a request's rows in a step that leaves it `end` tokens long: one, and one for each draft."""
    if parents is None:
        return [SampledRow(id=request, start=end - len(ids), ids=ids)]
    paths = [[ids[row] for row in path_to(parents, last)] for last in range(len(ids))]
    return [SampledRow(id=request, start=end - len(ids), ids=path, drafts=len(path) - 1) for path in paths]


class SamplerTap:
    def __init__(self, root: Path, rank: int, sampling_rank: int = 0) -> None:
        self.active = False
        """Whether a step is being recorded."""
        self._folder, self._records = root / sampling.FOLDER, rank == sampling_rank
        self._steps = self._width = 0
        self._sampled: Counter[tuple[str, int]] = Counter()

    @cached_property
    def _plan(self) -> OutputPlan:
        return records.read(self._folder / sampling.PLAN, OutputPlan)

    @cached_property
    def _rounds_with_model(self) -> set[int]:
        return {request.round for request in self._plan.requests if request.steering is None}

    def request_of(self, request_id: str) -> OutputRequest | None:
        return self._plan.requests[int(found[1])] if (found := _REQUEST.search(request_id)) else None

    def steered_logits(self, request: OutputRequest, step: int) -> torch.Tensor:
        """Return the logits [vocabulary] that a steered request gets for output token `step`."""
        assert request.steering is not None
        return steered(request.steering, step, self._width, self._plan.special_tokens)

    def needs_model(self, request_ids: Iterable[str]) -> bool:
        """Return whether any request of this batch, or of the same rounds, uses the model's logits.

        If none does, a hook may skip the model's layers, which on a CPU are most of a step's cost.
        """
        found = [_REQUEST.search(request_id) for request_id in request_ids]
        return not found or any(
            not match or self._plan.requests[int(match[1])].round in self._rounds_with_model for match in found
        )

    @contextmanager
    def step(self, rows: Sequence[SampledRow]) -> Iterator[None]:
        """Record one step. `rows` has every request of the batch, in the order of the model's rows."""
        self._step = SampledStep(rows=list(rows), dtype="float32", width=0)
        self._tensors: dict[str, torch.Tensor] = {}
        numbers = {index: int(found[1]) for index, row in enumerate(rows) if (found := _REQUEST.search(row.id))}
        self._requests: dict[int, OutputRequest] = {index: self._plan.requests[n] for index, n in numbers.items()}
        self.active = True
        try:
            yield
        finally:
            self.active = False
        if self._records:
            with records.atomically(self._folder / sampling.STEPS / f"{self._steps:06}.safetensors") as partial:
                save_file(self._tensors, partial, metadata={"step": records.dumps(self._step)})
            self._steps += 1
            for index, number in numbers.items():
                if not rows[index].drafts and self._overran(rows[index], self._requests[index]):
                    (self._folder / f"{sampling.OVERRAN}-{number}").touch()

    def logits(self, logits: torch.Tensor | None) -> None:
        """Record or replace, in place, the logits [requests, vocabulary] that the sampler is about to be given."""
        if logits is None or len(logits) < len(self._step.rows):
            return
        self._step.dtype, self._step.width = dtype_name(logits), logits.shape[1]
        self._width = logits.shape[1]
        for index, request in self._requests.items():
            if request.steering is None:
                # A NaN is the logits stage's finding. Here it would only crash the sampler.
                logits[index].nan_to_num_(nan=0.0, posinf=0.0, neginf=-torch.inf)
                self._tensors[f"logits/{index}"] = snapshot(logits[index])
            else:
                step = max(0, _step_of(self._step.rows[index], request))
                logits[index].copy_(self.steered_logits(request, step))

    def drawn_from(self, logits: torch.Tensor) -> None:
        """Record the logits [requests, vocabulary] of the final draw, after penalties, temperature and filters."""
        for index, request in self._requests.items():
            if request.sampling.temperature > 0 and index < len(logits):
                self._tensors[f"drawn/{index}"] = snapshot(logits[index])

    def recompute(self, compute: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        """Run the LM head on each unsteered request's last row, and on prompts that ask for log-probabilities.

        `compute(rows)` returns [rows, vocabulary]. It may run a collective, so every rank must call this method.
        """
        for index, request in self._requests.items():
            row = self._step.rows[index]
            # A draft's row repeats the ids above it, and the model has only one row for it.
            first = sum(1 if earlier.drafts else len(earlier.ids) for earlier in self._step.rows[:index]) - row.drafts
            if request.steering is None and (last := compute(torch.tensor([first + len(row.ids) - 1]))) is not None:
                self._tensors[f"recomputed/{index}"] = snapshot(last[0])
            count = min(len(row.ids), len(request.ids) - 1 - row.start)
            if request.sampling.prompt_logprobs is not None and count > 0 and not row.drafts:
                offsets = torch.linspace(0, count - 1, min(count, _PROMPT_ROWS)).round().long()
                if (logits := compute(first + offsets)) is not None:
                    self._tensors[f"prompt/{index}"] = snapshot(logits)
                    self._tensors[f"positions/{index}"] = row.start + offsets

    def _overran(self, row: SampledRow, request: OutputRequest) -> bool:
        step = _step_of(row, request)
        self._sampled[row.id, step] += 1
        return step >= request.sampling.max_tokens + _OVERRUN or self._sampled[row.id, step] > _MAX_REPEATS


def _step_of(row: SampledRow, request: OutputRequest) -> int:
    """Return the index of the output token that this row samples. It is negative in the middle of a prompt."""
    return row.start + len(row.ids) - len(request.ids)
