"""Check that every pipeline stage, replica and expert rank was judged, and say where a difference was seen."""

from __future__ import annotations

from difftest.findings import Gap, Stage
from difftest.judge import experts, rule
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.ranges import ranges
from difftest.trace.replay import Series

_ROUTED = "difftest chooses each request's replica, so the engine's load balancer was not exercised."
_FIRST_ONLY = "Only replica 0 ran all the inputs and the output stage. Each other replica ran a few of the inputs."


def judge(evidence: Evidence) -> Outcome:
    outcome, sizes = Outcome(), evidence.parallel
    if sizes.tensor_only or not evidence.replay.ran_on:
        return outcome
    outcome.measures["parallel"] = vars(sizes).copy()
    parts = [f"{sizes.tensor} tensor-parallel ranks"] if sizes.tensor > 1 else []
    if sizes.pipeline > 1:
        layers = " | ".join(_layers_of(evidence, stage) for stage in range(sizes.pipeline))
        parts.append(f"{sizes.pipeline} pipeline stages (layers {layers})")
    if sizes.data > 1:
        counts = " | ".join(str(len(evidence.inputs_on(replica))) for replica in range(sizes.data))
        parts.append(f"{sizes.data} replicas ({counts} inputs)")
        outcome.gaps += [Gap(stage=Stage.ACTIVATIONS, reason=reason) for reason in (_ROUTED, _FIRST_ONLY)]
    if sizes.expert > 1:
        parts.append(f"experts split over {sizes.expert} ranks")
        outcome.gaps += experts.gaps(evidence)
    outcome.notes.append(f"Parallelism: {', '.join(parts)}.")
    return outcome


def required(evidence: Evidence, compared: int) -> str | None:
    """Return which rank, replica or rank's experts went unjudged, or None."""
    sizes = evidence.parallel
    if sizes.tensor_only:
        return None
    ran = {rank for ranks in evidence.replay.ran_on.values() for rank in ranks}
    for rank in (rank for rank in range(sizes.ranks) if rank not in ran):
        return f"No request reached {sizes.name_of(rank)} of the engine, so it was not tested."
    seen = [_compared(evidence, evidence.inputs_on(replica)) for replica in range(sizes.data)]
    for replica, own in enumerate(seen):
        for missed in sorted(set().union(*seen) - own):
            return f"Nothing was compared for {missed} on replica {replica}. The gaps say why."
    return experts.unjudged(evidence) if sizes.expert > 1 else None


def where(evidence: Evidence, series: Series, diverging: set[str]) -> str:
    """Say which stage computed a series, and which replicas show its divergence. `diverging` names those inputs."""
    sizes, sentences = evidence.parallel, []
    if sizes.pipeline > 1 and (stage := _stage_of(evidence, series.point)) is not None:
        sentences.append(f"It runs in pipeline stage {stage}.")
    if sizes.data > 1:
        showing = [replica for replica in range(sizes.data) if diverging & evidence.inputs_on(replica)]
        listed = f"replica{'s' * (len(showing) > 1)} {', '.join(map(str, showing))}"
        sentences.append("Every replica shows it." if len(showing) == sizes.data else f"Only on {listed}.")
    return " ".join(sentences)


def agreeing(evidence: Evidence) -> set[tuple[str, str]]:
    """Return each (input, point) whose replica, if there are several, agrees at that point on all its inputs."""
    found = set()
    for inputs in map(evidence.inputs_on, range(evidence.parallel.data)) if evidence.parallel.data > 1 else ():
        own = [series for series in evidence.replay.series if series.input in inputs]
        wrong = {series.point for series in own if rule.score(series, evidence.plan.dtype).first is not None}
        found |= {(series.input, series.point) for series in own if series.point not in wrong}
    return found


def handover(evidence: Evidence, earlier: str, later: str) -> str:
    """Return a sentence if a value passes from one stage to another between two points, and otherwise nothing."""
    first, second = (_stage_of(evidence, point) for point in (earlier, later))
    crosses = evidence.parallel.pipeline > 1 and None not in (first, second) and first != second
    return f" That is where pipeline stage {first} sends its result to stage {second}." if crosses else ""


def _stages_holding(evidence: Evidence, point: str) -> set[int]:
    holders = (rank for rank, aligned in enumerate(evidence.aligned) if point in aligned.modules)
    return {evidence.parallel.place(rank).stage for rank in holders}


def _stage_of(evidence: Evidence, point: str) -> int | None:
    """Return the stage that runs a point. Some models build their tower and their final norm in every stage."""
    if point == evidence.plan.head:
        return evidence.parallel.pipeline - 1
    found = evidence.plan.point_of(point)
    return (min if found and found.tower else max)(_stages_holding(evidence, point), default=None)


def _layers_of(evidence: Evidence, stage: int) -> str:
    blocks = (point for point in evidence.plan.points if point.kind == "block" and not point.tower)
    layers = [block.layer or 0 for block in blocks if stage in _stages_holding(evidence, block.name)]
    return ", ".join(ranges(layers)) or "unknown"


def _compared(evidence: Evidence, inputs: set[str]) -> set[str]:
    """Return the layers, and the logits, for which these inputs have a compared output."""
    towers = {point.name for point in evidence.plan.points if point.tower}
    own = [series for series in evidence.replay.series if series.input in inputs and series.point not in towers]
    layers = {f"layer {s.layer}" for s in own if s.side == "out" and s.layer is not None}
    return layers | {"the logits" for series in own if series.side in ("logits", "sampled")}
