"""Take a started engine through a live weight update, and record its state before and after."""

from __future__ import annotations

import shutil
from dataclasses import replace
from itertools import cycle, islice
from typing import Literal

from difftest.reference.replicas import with_replicas
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import StartedEngine
from difftest.trace import records
from difftest.trace.capture import Capture, Launch
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.reload import KEPT_SALT

_LIST_TENSORS = "difftest.observe.reload:list_tensors"
_SHORT_PROMPT, _DECODE_STEPS = 24, 2
_LEAST_PAGE = 64
"""Engines keep a recurrent state in the prefix cache only at multiples of this many tokens, whatever their page is."""
_MARGIN = 12

BEFORE, UPDATED, WOKEN, COLD = "before", "updated", "woken", "cold"
"""The states that are recorded. `LiveUpdate.logits` and `LiveUpdate.tensors` give each one's two jobs."""


def on_first_checkpoint(launch: Launch, reference: ReferenceClient) -> Launch:
    """Return the launch of an engine that is updated, given that of a cold start on the second checkpoint."""
    return replace(launch, model=str(reference.reload.first), reload=launch.model) if reference.reload else launch


class LiveUpdate:
    """The jobs on one started engine. Like all its jobs, they do nothing once it has crashed."""

    def __init__(self, engine: StartedEngine, plan: Plan, launch: Launch) -> None:
        self._engine, self._replicas = engine, launch.parallel.data
        self._plan = replace(plan, points=[], cache_shapes={}, stress=None)
        # Any ids will do, if no image is missing for them.
        text = [planned.all_ids for planned in plan.inputs if not planned.media]
        self._ids = max(text, key=len, default=[0])
        # These read what a short prompt does not: the later rows of a rotary table, and each kind of tower.
        own = sorted((planned for planned in plan.inputs if not planned.repeats), key=lambda planned: len(planned.ids))
        longest = {(bool(p.images), bool(p.audio), bool(p.videos)): p for p in own if not p.group}
        self._far = [replace(planned, decode_ids=(planned.decode_ids or [])[:1]) for planned in longest.values()]
        limits = engine.limits()
        self._room = min(launch.max_length, launch.args.get("max_model_len") or launch.max_length) - _MARGIN
        self._cached_length = 2 * max(limits.page, _LEAST_PAGE) + 8 if limits.prefix_cache else 1

    def logits(self, state: str) -> Capture:
        """Return the job that ran a few requests alone, so that their logits depend only on the engine's state."""
        return Capture(self._engine.root, f"{state}-logits")

    def tensors(self, state: str) -> Capture:
        """Return the job that listed the model's tensors, and sent the prompt that tests the prefix cache."""
        return Capture(self._engine.root, f"{state}-tensors")

    def run_and_update(self) -> None:
        """Run the case's inputs on the first checkpoint, so that the engine fills its caches, and then update it."""
        first = Capture(self._engine.root, "first")
        self._run(first, with_replicas(self._plan, self._replicas).inputs)
        shutil.rmtree(first.folder, ignore_errors=True)
        self.record(BEFORE)
        if self._engine.crash is None:
            self._update(UPDATED, "reload")

    def sleep_and_update(self) -> None:
        self._run(Capture(self._engine.root, "cached-again"), self._cached())
        self._update(WOKEN, "sleep")

    def record(self, state: str) -> None:
        ids = self._prompt(_SHORT_PROMPT)
        alone = PlannedInput(name="alone", ids=ids, decode_ids=[*islice(cycle(ids), _DECODE_STEPS)])
        self._run(self.logits(state), self._on_each_replica([alone, *(self._far if state != BEFORE else ())]))
        # The tensors are listed after a request, since an engine may derive some in its first step.
        listing = {"function": _LIST_TENSORS, "folder": str(self.tensors(state).folder)}
        self._run(self.tensors(state), self._cached(times=2 if state == BEFORE else 1), listing)

    def _update(self, state: str, during: Literal["reload", "sleep"]) -> None:
        engine = self._engine
        engine.renew_timeout()
        engine.call("update", asleep=during == "sleep")
        self.record(state)
        for path in engine.root.glob("update-*.json") if engine.crash is None else ():
            path.rename(self.tensors(state).folder / path.name)
        if engine.crash is not None:
            engine.crash = replace(engine.crash, during=during, phase=None, input=None, position=None)

    def _cached(self, times: int = 1) -> list[PlannedInput]:
        ids = self._prompt(self._cached_length)
        sent = [PlannedInput(name=f"cached-{n}", ids=ids, decode_ids=[], tenant=KEPT_SALT) for n in range(times)]
        return self._on_each_replica(sent)

    def _prompt(self, length: int) -> list[int]:
        return [*islice(cycle(self._ids), max(1, min(length, self._room)))]

    def _on_each_replica(self, inputs: list[PlannedInput]) -> list[PlannedInput]:
        copies = [replace(p, name=f"{p.name}-{n}", replica=n) for n in range(self._replicas) for p in inputs]
        return [replace(planned, round=number) for number, planned in enumerate(copies)]

    def _run(self, job: Capture, inputs: list[PlannedInput], extension: dict[str, str] | None = None) -> None:
        records.write(job.plan_file, replace(self._plan, inputs=inputs))
        self._engine.capture(job.plan_file, job.job, extension)
