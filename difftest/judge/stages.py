"""The checks that the judge runs, in order. A new stage is a module and a row of `CHECKS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from difftest.findings import Finding, Gap, Stage
from difftest.judge import (
    activations,
    cache,
    config_keys,
    drafter,
    logits,
    lora,
    output,
    parallel,
    pooling,
    prefix_hits,
    processor,
    quantised,
    reload,
    requests,
    rollouts,
    routing,
    served,
    server,
    settings,
    speculation,
    unasked_quantisation,
    unused,
    waveforms,
    weight_files,
    weights,
    without_replay,
)
from difftest.judge.evidence import Evidence, Outcome

Basis = Literal["replay", "no-replay", "served-only"]
"""What values are compared with: a replay in transformers, another engine or prefill, or only log-probabilities."""


@dataclass(frozen=True)
class Check:
    """One row of `CHECKS`."""

    stage: Stage
    compare: Callable[[Evidence], Outcome] | None = None
    explain: Callable[[Evidence, list[Finding]], Outcome] | None = None
    """A check that runs after every `compare`, on their findings. Its `Outcome.causes` may explain them."""
    basis: Basis | None = None
    """The only basis on which the check runs, or None if it always runs."""
    required: Callable[[Evidence, int], str | None] = lambda evidence, compared: None
    """A function of the stage's comparison count that returns why too little was compared for a match, or None."""


def checks_for(evidence: Evidence) -> list[Check]:
    basis = "replay" if evidence.plan.reference else "no-replay"
    basis = "served-only" if evidence.served and not evidence.served.observed else basis
    absent = Stage.OUTPUT if evidence.outputs is None else None  # as in a capture from an earlier release
    return [check for check in CHECKS if check.basis in (None, basis) and check.stage is not absent]


def _every_layer(evidence: Evidence, compared: int) -> str | None:
    plan = evidence.plan
    outputs = {s.point for s in evidence.replay.series if s.side == "out" and s.key not in evidence.misaligned}
    missed = set(range(plan.layers or 1)) - {p.layer for p in plan.points if not p.tower and p.name in outputs}
    return (
        f"difftest could not see into layer {min(missed)} of the engine's model. The gaps say why." if missed else None
    )


def _some_logits(evidence: Evidence, compared: int) -> str | None:
    return None if compared else "difftest could not read the engine's logits. The gaps say why."


def _unreadable(stage: Stage, evidence: Evidence) -> Outcome:
    if stage is Stage.PROCESSOR and evidence.server is not None:
        return Outcome()
    reason = f"Only log-probabilities were compared, through the public API. {evidence.unreadable}"
    return Outcome(gaps=[Gap(stage=stage, reason=reason)])


_NEED_HOOKS = (Stage.PROCESSOR, Stage.SETTINGS, Stage.WEIGHTS, Stage.ACTIVATIONS, Stage.CACHE)
CHECKS = (
    Check(Stage.PROCESSOR, waveforms.judge),
    Check(Stage.PROCESSOR, processor.judge),
    Check(Stage.PROCESSOR, pooling.judge_truncation),
    Check(Stage.PROCESSOR, server.judge_prompts),
    Check(Stage.LOAD, lambda evidence: Outcome(compared=len(evidence.ready))),
    *(Check(stage, partial(_unreadable, stage), basis="served-only") for stage in _NEED_HOOKS),
    Check(Stage.SETTINGS, explain=settings.judge),
    Check(Stage.SETTINGS, explain=config_keys.judge),
    Check(Stage.SETTINGS, unasked_quantisation.judge),
    Check(Stage.WEIGHTS, explain=weight_files.judge),
    Check(Stage.WEIGHTS, explain=weights.judge),
    Check(Stage.WEIGHTS, reload.judge_weights, required=reload.required),
    Check(Stage.WEIGHTS, explain=lora.judge, basis="replay"),
    Check(Stage.WEIGHTS, explain=unused.judge),
    Check(Stage.WEIGHTS, drafter.judge),
    Check(Stage.ACTIVATIONS, requests.judge),
    Check(Stage.ACTIVATIONS, speculation.judge_steps, required=speculation.steps_required),
    Check(Stage.ACTIVATIONS, activations.judge, basis="replay", required=_every_layer),
    Check(Stage.ACTIVATIONS, routing.judge, basis="replay"),
    Check(Stage.ACTIVATIONS, without_replay.judge_blocks, basis="no-replay"),
    Check(Stage.ACTIVATIONS, parallel.judge, required=parallel.required),
    Check(Stage.CACHE, prefix_hits.judge),
    Check(Stage.CACHE, pooling.judge_whole_prompts),
    Check(Stage.CACHE, reload.judge_prefix_cache),
    Check(Stage.CACHE, quantised.judge_scales, basis="replay"),
    Check(Stage.CACHE, cache.judge, basis="replay"),
    Check(Stage.CACHE, without_replay.judge_cache, basis="no-replay"),
    Check(Stage.LOGITS, logits.judge, basis="replay"),
    Check(Stage.LOGITS, pooling.judge_output, basis="replay", required=pooling.required),
    Check(Stage.LOGITS, without_replay.judge_logits, basis="no-replay"),
    Check(Stage.LOGITS, served.judge, required=_some_logits),
    Check(Stage.LOGITS, lora.coverage, basis="replay", required=lora.required),
    Check(Stage.OUTPUT, output.judge, required=output.required),
    Check(Stage.OUTPUT, speculation.judge_output, required=speculation.verifier_required),
    Check(Stage.OUTPUT, server.judge_replies, required=server.required),
    Check(Stage.OUTPUT, explain=rollouts.judge, required=rollouts.required),
)
