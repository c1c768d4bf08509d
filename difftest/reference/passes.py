"""One pass of the reference over an input, with the engine's values put in."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from difftest.checkpoint.architecture import first_line
from difftest.engines.hf import cache, encoding
from difftest.errors import stop_if_exhausted
from difftest.reference.captured import CapturedInput
from difftest.reference.disk import Spill
from difftest.reference.injection import Injection, PointSide, Visit
from difftest.reference.routing import Choice, watching_routers
from difftest.reference.tables import Lazy
from difftest.reference.upcast import widened
from difftest.trace import keys
from difftest.trace.capture import ROW_KINDS
from difftest.trace.plan import Plan


@dataclass
class Pass:
    """What it gave, beyond the points."""

    logits: Lazy
    """Only the rows that the engine has too."""
    leftovers: dict[tuple[str, PointSide], tuple[str, str]]
    rows: dict[tuple[int, str], Lazy]
    states: dict[tuple[int, str], dict[int, Lazy]] = field(default_factory=lambda: defaultdict(dict))
    choices: dict[str, Choice] = field(default_factory=dict)
    cannot_decode: str | None = None

    def positions(self, layer: int, kind: str) -> set[int]:
        """Those for which it has this kind of cache."""
        if kind in ROW_KINDS:
            return set(range(len(self.rows.get((layer, "key"), ()))))
        return set(self.states[layer, kind])

    def cached(self, layer: int, kind: str, positions: torch.Tensor) -> torch.Tensor:
        if kind not in ROW_KINDS:
            return torch.cat([self.states[layer, kind][position][:] for position in positions.tolist()])
        if kind == "latent":
            keys, values = self.rows[layer, "key"], self.rows[layer, "value"]
            return torch.cat([keys[positions], values[positions]], -1)
        return self.rows[layer, kind][positions]


@dataclass
class Passes:
    plan: Plan
    ids: list[int]
    prompt: int
    """How many of `ids` the engine took in prefill."""
    encoded: dict[str, Any]
    captured: CapturedInput
    injection: Injection
    spill: Spill
    logit_rows: torch.Tensor

    def run(self, model: Any, visited: Callable[[Visit], None]) -> Pass:
        rows: dict[tuple[int, str], Lazy] = {}

        def seen(layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
            rows[layer, "key"], rows[layer, "value"] = self.spill.keep(keys), self.spill.keep(values)

        with (
            self.injection.into(model, range(len(self.ids)), visited),
            widened(model),
            cache.RowWatch(seen).over(model),
            watching_routers(model, self.plan.points, len(self.ids)) as routers,
        ):
            logits = model(**encoding.model_inputs(self.ids, self.encoded, model))["logits"]
        result = Pass(self.spill.keep_only(logits[0], self.logit_rows), self.injection.leftovers(), rows)
        del logits
        for point, router in routers.items():
            chosen = self.captured.stored(keys.join(point, keys.EXPERTS, 0))
            if choice := router.choice(chosen[0].values.shape[1] if chosen else None):
                result.choices[point] = choice
        if any(kind not in ROW_KINDS for shapes in self.plan.cache_shapes.values() for kind in shapes):
            try:
                self._step_through(model, result)
            except Exception as error:
                stop_if_exhausted(error)
                traceback.print_exc()
                result.cannot_decode = first_line(error)
        return result

    def _step_through(self, model: Any, result: Pass) -> None:
        """One prefill leaves only the last state, so states come from a prefill and real decode steps."""
        prompt = min(self.prompt, len(self.ids))
        output: dict[str, Any] = {}
        for end in range(prompt, len(self.ids) + 1):
            if end == prompt:
                start, inputs = 0, encoding.model_inputs(self.ids[:end], self.encoded, model)
            else:
                start, inputs = end - 1, cache.decode_inputs(model, output, self.ids[end - 1], end - 1)
            with self.injection.into(model, range(start, end)), widened(model):
                output = model(**inputs)
            for layer, kind, state in cache.states(cache.cache_of(output), self.plan.layers or 0):
                result.states[layer, kind][end - 1] = self.spill.keep(state[None])
