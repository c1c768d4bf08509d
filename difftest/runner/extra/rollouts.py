"""Have the main engine score an RL dump's rollouts, after its capture."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from pathlib import Path

from difftest.judge import Evidence
from difftest.runner.extra.base import ExtraRun
from difftest.runner.started_engine import StartedEngine, with_context
from difftest.trace import records
from difftest.trace.capture import Capture, Launch
from difftest.trace.plan import CONTEXT_MARGIN, PlannedInput
from difftest.trace.rollouts import FILE, Rollout, Rollouts

_JOB = "rollouts"


class RolloutsRun(ExtraRun):
    captures = 0
    _rollouts: Rollouts | None = None

    def before(self, launch: Launch) -> Launch:
        plan = self.reference.plan
        if not plan.rollouts:
            return launch
        self._rollouts = rollouts = records.read(self.reference.scratch / FILE, Rollouts)
        # One prefill gives every token's logits. Decode takes a step for each, and a verify step has drafts for rows.
        rollouts.decoded = plan.effort == "deep" and launch.speculation is None
        longest = max(len(rollout.prompt) + len(rollout.completion) for rollout in rollouts.items)
        return with_context(launch, int(min(plan.max_positions or math.inf, longest + CONTEXT_MARGIN)))

    def during(self, engine: StartedEngine) -> None:
        if (rollouts := self._rollouts) is None or engine.crash is not None:
            return
        self.proves_dtype = True
        plan = replace(self.reference.plan, points=[], cache_shapes={}, stress=None)
        plan.inputs = [_as_input(rollout, rollouts) for rollout in rollouts.items]
        records.write(plan_file := self.folder / "rollouts-plan.json", plan)
        where = {"rollouts": str(self.reference.scratch / FILE), "out": str(Capture(engine.root, _JOB).folder)}
        engine.renew_timeout()
        engine.capture(plan_file, _JOB, {"function": "difftest.observe.rollouts:install", **where})
        if (crash := engine.crash) is not None:
            place = f'While it scored the rollout "{crash.input}": ' if crash.input else "While it scored rollouts: "
            ended = replace(crash, during="output", phase=None, input=None, position=None)
            engine.crash = replace(ended, exception=place + crash.exception)

    def after(self, evidence: Evidence, capture: Capture) -> None:
        if (rollouts := self._rollouts) is None:
            return
        evidence.rollouts, found = rollouts, _read(Capture(capture.root, _JOB).folder)
        for rollout in rollouts.items:
            for index, scores in enumerate(rollout.scores):
                values = found.get((rollout.name, index), {})
                if all(at in values for at, _, _ in rollout.sources(scores.formula)):
                    scores.engine = [values.get(at, math.nan) for at in range(len(rollout.completion))]
                elif rollouts.failure is None:
                    rollouts.failure = f'difftest got no logits from the engine for some tokens of "{rollout.name}".'


def _as_input(rollout: Rollout, rollouts: Rollouts) -> PlannedInput:
    ids = rollout.prompt + rollout.completion
    prefilled = len(rollout.prompt) if rollouts.decoded else len(ids)
    return PlannedInput(name=rollout.name, ids=ids[:prefilled], decode_ids=ids[prefilled:], adapter=rollouts.adapter)


def _read(folder: Path) -> dict[tuple[str, int], dict[int, float]]:
    """Return (rollout, index of its `Scores`) -> token -> the engine's value. After preemption, the first counts."""
    found: dict[tuple[str, int], dict[int, float]] = {}
    for path in sorted(folder.glob("scores-*.jsonl")):
        for line in path.read_text().split("\n")[:-1]:  # a crash may have cut the last line
            name, index, tokens, values = json.loads(line)
            known = found.setdefault((name, index), {})
            known.update((at, value) for at, value in zip(tokens, values, strict=True) if at not in known)
    return found
