"""Run one pass of the reference over an input, with the engine's values injected."""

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
from difftest.reference.model import upcasting
from difftest.reference.quantised import Around, unchanged
from difftest.reference.routing import Choice, watch_routers
from difftest.reference.tables import Lazy
from difftest.trace import keys
from difftest.trace.capture import CROSS_KINDS, ROW_KINDS
from difftest.trace.plan import Plan


@dataclass
class Pass:
    """The logits, caches and expert choices of one pass. The points' values go to a callback instead."""

    logits: Lazy
    """[tokens, vocabulary]. Only the rows that the engine captured can be read."""
    leftovers: dict[tuple[str, PointSide], tuple[str, str]]
    rows: dict[tuple[int, str], Lazy]
    """(layer, "key" or "value") -> the KV cache, with one row per token."""
    states: dict[tuple[int, str], dict[int, Lazy]] = field(default_factory=lambda: defaultdict(dict))
    """(layer, kind) -> position -> the conv or recurrent state after that position, [1, ...]."""
    choices: dict[str, Choice] = field(default_factory=dict)
    cannot_decode: str | None = None
    """The error that the reference raised in the decode steps that produce `states`."""

    def positions(self, layer: int, kind: str) -> set[int]:
        """Return the positions for which the pass has this kind of cache."""
        if kind in CROSS_KINDS:
            return set(range(len(self.rows.get((layer, kind), ()))))
        if kind in ROW_KINDS:
            return set(range(len(self.rows.get((layer, "key"), ()))))
        return set(self.states[layer, kind])

    def cached(self, layer: int, kind: str, positions: torch.Tensor) -> torch.Tensor:
        """Return the cache at `positions`, as [positions, ...]. A latent row is the key followed by the value."""
        if kind not in (*ROW_KINDS, *CROSS_KINDS):
            return torch.cat([self.states[layer, kind][position][:] for position in positions.tolist()])
        if kind == "latent":
            keys, values = self.rows[layer, "key"], self.rows[layer, "value"]
            return torch.cat([keys[positions], values[positions]], -1)
        return self.rows[layer, kind][positions]


@dataclass
class PassRunner:
    """The arguments that one input's float32 pass and noise pass share."""

    plan: Plan
    ids: list[int]
    prompt: int
    """The number of `ids` that the engine ran in prefill."""
    encoded: dict[str, Any]
    captured: CapturedInput
    injection: Injection
    spill: Spill
    logit_rows: torch.Tensor

    def run(self, model: Any, visited: Callable[[Visit], None], around: Around = unchanged) -> Pass:
        """Run `model` over all the ids as one prefill, inside `around(model)`, and call `visited` at each point."""
        rows: dict[tuple[int, str], Lazy] = {}

        def seen(layer: int, cached: dict[str, torch.Tensor]) -> None:
            rows.update({(layer, kind): self.spill.keep(values) for kind, values in cached.items()})

        with (
            self.injection.into(model, range(len(self.ids)), visited),
            upcasting(model),
            cache.RowWatch(seen).over(model),
            watch_routers(model, self.plan.points, len(self.ids)) as routers,
            around(model),
        ):
            logits = encoding.logits(model, self.ids, self.encoded)
        result = Pass(self.spill.keep_only(logits[0], self.logit_rows), self.injection.leftovers(), rows)
        del logits
        for point, router in routers.items():
            chosen = self.captured.stored(keys.join(point, keys.EXPERTS, 0))
            if choice := router.choice(chosen[0].values.shape[1] if chosen else None):
                result.choices[point] = choice
        if self.plan.has_state:
            try:
                with around(model):
                    self._step_through(model, result)
            except Exception as error:
                stop_if_exhausted(error)
                traceback.print_exc()
                result.cannot_decode = first_line(error)
        return result

    def _step_through(self, model: Any, result: Pass) -> None:
        """Record the conv and recurrent states after the prompt and after each decode step.

        A single prefill leaves only the final state, so this runs a prefill of the prompt and then real decode steps.
        """
        prompt = min(self.prompt, len(self.ids))
        output: dict[str, Any] = {}
        for end in range(prompt, len(self.ids) + 1):
            if end == prompt:
                start, inputs = 0, encoding.model_inputs(self.ids[:end], self.encoded, model)
            else:
                start, inputs = end - 1, cache.decode_inputs(model, output, self.ids[end - 1], end - 1)
            with self.injection.into(model, range(start, end)), upcasting(model):
                output = model(**inputs)
            for layer, kind, state in cache.states(cache.cache_of(output), self.plan.layers or 0):
                result.states[layer, kind][end - 1] = self.spill.keep(state[None])
