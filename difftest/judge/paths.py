"""Work out which serving path each step of an input really took."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from difftest.findings import Gap, Stage
from difftest.judge.evidence import Evidence
from difftest.trace.paths import WIDE_FROM, ServingPath
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import StepTaken, recomputed_from

WORDS = {
    ServingPath.PLAIN: "a request alone",
    ServingPath.BATCH: "an uneven batch",
    ServingPath.CHUNKS: "later prefill chunks",
    ServingPath.PREFIX: "a prefix-cache hit",
    ServingPath.REUSE: "a one-token prompt in a used slot",
    ServingPath.WIDE: f"a decode batch of over {WIDE_FROM - 1} requests",
    ServingPath.PREEMPTION: "a preempted request",
}


def path_of(evidence: Evidence, name: str, step: int) -> str:
    """Return the most specific serving path of a step. A chunk batched with other requests counts as a chunk."""
    steps, prompt = evidence.replay.steps.get(name, []), len(evidence.input(name).ids)
    if step >= len(steps):
        return ServingPath.PLAIN
    if recomputed_from(steps[: step + 1]):
        return ServingPath.PREEMPTION
    if steps[0].start:
        return ServingPath.PREFIX
    if prompt == 1 and steps[0].used_slot:
        return ServingPath.REUSE
    if 0 < steps[step].start < prompt:
        return ServingPath.CHUNKS
    if steps[step].decoding >= WIDE_FROM:
        return ServingPath.WIDE
    return ServingPath.BATCH if steps[step].batched else ServingPath.PLAIN


def taken(evidence: Evidence) -> list[str]:
    """Return the serving paths that at least one step took."""
    found: set[str] = set()
    for name, steps in evidence.replay.steps.items():
        found |= {path_of(evidence, name, step) for step in range(len(steps))}
        found |= {path for path, took in _stress_paths(evidence, evidence.input(name), steps).items() if took}
    return [path.value for path in ServingPath if path in found]


def _stress_paths(evidence: Evidence, planned: PlannedInput, steps: list[StepTaken]) -> dict[str, object]:
    """Return whether the input took each of the paths that `path_of` does not name."""
    limits = evidence.plan.stress and evidence.plan.stress.limits
    if not limits or not steps:
        return {}
    hit, prompt = steps[0].start, len(planned.ids)
    first, last = planned.image_span or (0, 0)
    # A miss shows an eviction only if the same kind of request got a hit while its prefix was fresh.
    fresh = (other for other in evidence.plan.inputs if other.group == ServingPath.PREFIX)
    hits = (step.start for other in fresh for step in evidence.replay.steps.get(other.name, [])[:1])
    return {
        ServingPath.MIXED: any(0 < step.decoding < step.requests for step in steps),
        ServingPath.NEW_PAGE: any(step.start >= prompt and step.start % limits.page == 0 for step in steps),
        ServingPath.LOOK_ALIKE: planned.group == ServingPath.LOOK_ALIKE,
        ServingPath.EVICTION: planned.group == ServingPath.EVICTION and not hit and any(hits),
        ServingPath.ABORT: planned.abort_after and len(evidence.replay.fed[planned.name]) < len(planned.all_ids),
        ServingPath.IMAGE_CHUNKS: any(first < step.start <= last for step in steps[1:]),
        ServingPath.IMAGE_PREFIX: planned.image_span and hit > first,
    }


def reach(evidence: Evidence) -> dict[str, Any] | None:
    """Return how far the workload went, or None if the capture does not record the sizes of its steps."""
    steps = [step for steps in evidence.replay.steps.values() for step in steps if step.tokens]
    if not steps:
        return None
    return {
        "effort": evidence.plan.effort,
        "prompts": sum(map(bool, evidence.replay.steps.values())),
        "screened_only": len(evidence.replay.screened),
        "tokens": sum(step.tokens for step in steps),
        "longest_position": max(step.start + step.tokens for step in steps) - 1,
        "widest_step": max(step.rows for step in steps),
        "widest_batch": max(step.requests for step in steps),
        "paths": taken(evidence),
    }


def gaps(evidence: Evidence) -> Iterable[Gap]:
    """Yield a gap for each planned path that the engine never took, unless it crashed."""
    if not evidence.capture_crashed:
        took = taken(evidence)
        for path in (path for path in evidence.plan.paths if path not in took):
            yield Gap(stage=Stage.ACTIVATIONS, reason=f'The "{path}" path was not exercised: the engine never took it.')


def in_words(showing: set[str], seen: set[str]) -> str:
    """Say which of the `seen` paths show a divergence. The text is empty if fewer than two paths were seen."""

    def listed(paths: set[str]) -> str:
        return ", ".join(words for path, words in WORDS.items() if path in paths)

    if len(seen) < 2:
        return ""
    return (
        f"Shown by: {listed(showing)}. Not by: {listed(seen - showing)}."
        if seen - showing
        else "Every serving path shows it."
    )
