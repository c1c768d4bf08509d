"""Work out which serving path each step of an input really took."""

from __future__ import annotations

from collections.abc import Iterable

from difftest.findings import Gap, Stage
from difftest.judge.evidence import Evidence
from difftest.trace.paths import ServingPath

WORDS = {
    ServingPath.PLAIN: "a request alone",
    ServingPath.BATCH: "an uneven batch",
    ServingPath.CHUNKS: "later prefill chunks",
    ServingPath.PREFIX: "a prefix-cache hit",
    ServingPath.REUSE: "a one-token prompt in a used slot",
}


def path_of(evidence: Evidence, name: str, step: int) -> str:
    """Return the most specific serving path of a step. A chunk batched with other requests counts as a chunk."""
    steps, prompt = evidence.replay.steps.get(name, []), len(evidence.input(name).ids)
    if step >= len(steps):
        return ServingPath.PLAIN
    if steps[0].start:
        return ServingPath.PREFIX
    if prompt == 1 and steps[0].used_slot:
        return ServingPath.REUSE
    if 0 < steps[step].start < prompt:
        return ServingPath.CHUNKS
    return ServingPath.BATCH if steps[step].batched else ServingPath.PLAIN


def taken(evidence: Evidence) -> list[str]:
    """Return the serving paths that at least one step took."""
    found = {
        path_of(evidence, name, step) for name, steps in evidence.replay.steps.items() for step in range(len(steps))
    }
    return [path for path in WORDS if path in found]


def gaps(evidence: Evidence) -> Iterable[Gap]:
    """Yield a gap for each planned path that the engine never took, unless it crashed."""
    if evidence.crash is None:
        for path in (path for path in evidence.plan.paths if path not in taken(evidence)):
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
