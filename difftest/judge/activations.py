"""The activations stage: check that each module gives the reference's output for the same input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

from difftest.findings import Code, Gap, Stage
from difftest.judge import parallel, paths, routing, rule
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.quantised import mostly_unjudged
from difftest.judge.series import Scored, outcome_of
from difftest.trace import keys
from difftest.trace.plan import LEFT_OUT
from difftest.trace.replay import Series

_OUTPUTS = {
    "part": (Code.OUTPUT, "Given the same input, its output differs from the reference's."),
    "block": (Code.BLOCK_OUTPUT, "The block's output differs, by more than the parts that were compared account for."),
}


@contextmanager
def scored_once(evidence: Evidence) -> Iterator[None]:
    """Cache the result of `scored`, which several stages ask for. The evidence must not change inside the block."""
    vars(evidence)["_scored"] = cache(partial(_score_all, evidence))
    try:
        yield
    finally:
        vars(evidence).pop("_scored", None)


def scored(evidence: Evidence) -> list[Scored]:
    """Return the score of every point's input and output, in execution order for each input."""
    return [*vars(evidence)["_scored"]()] if "_scored" in vars(evidence) else _score_all(evidence)


def _score_all(evidence: Evidence) -> list[Scored]:
    dtype = evidence.plan.dtype
    ties = {(r.input, r.point): routing.ties(r, dtype) for r in evidence.replay.routings}
    shown = {(s.input, s.point) for s in evidence.replay.series if s.side == "out" and s.key not in evidence.misaligned}
    uncaptured_moe = {
        (name, evidence.block_of(point)): found for (name, point), found in ties.items() if (name, point) not in shown
    }
    pixels = pixel_inputs(evidence)
    results = []
    for series in evidence.replay.series:
        if series.side in ("in", "out"):
            found = ties.get((series.input, series.point)) if series.side == "out" else None
            # If an MoE layer's output was not captured, its near ties affect the rest of its block.
            found = found or uncaptured_moe.get((series.input, evidence.block_of(series.point)))
            # A processor may return pixels in float16, whatever the model's dtype.
            limit_dtype = rule.coarser(dtype, "float16") if any(series is first for first in pixels) else dtype
            excused, quiet = (found.excused, found.quiet) if found else ((), ())
            results.append(Scored(series, rule.score(series, limit_dtype, excused=excused, quiet=quiet)))
    return results


def in_tower(evidence: Evidence, series: Series) -> bool:
    """Return whether `series` belongs to a point of the vision tower."""
    point = evidence.plan.point_of(series.point)
    return point is not None and point.tower and point.name == series.point


def pixel_inputs(evidence: Evidence) -> list[Series]:
    """Return the input of the vision tower's first module, for each input that has images."""
    return [s for s in evidence.replay.series if s.side == "in" and s.order == 0 and in_tower(evidence, s)]


def blind_sides(evidence: Evidence) -> dict[str, str]:
    """Map each ``point|side`` that cannot be compared within rounding to the reason why.

    The replay does not insert the engine's value after a part that was left out of the capture. Such a part's error
    therefore reaches the rest of its block, which is then listed too.
    """
    parts = {point: reason for aligned in evidence.aligned for point, reason in aligned.blind.items()}
    sides = {keys.join(point, "out"): reason for point, reason in parts.items()}
    for block, left_out in evidence.plan.left_out_parts().items():
        for name in [name for name in left_out if name in parts][:1]:
            kept = [p.name for p in evidence.plan.points if p.block == block and p.name not in left_out]
            reached = [keys.join(block, "out"), *(keys.join(part, "in") for part in kept)]
            sides = dict.fromkeys(reached, f"It carries the error of {name}. {parts[name]}") | sides
    return sides


def judge(evidence: Evidence) -> Outcome:
    blind = blind_sides(evidence)
    pixels = pixel_inputs(evidence)
    items = [item for item in scored(evidence) if item.series.key not in evidence.misaligned]
    items = [Scored(item.series, rule.gross(item.series)) if item.series.key in blind else item for item in items]
    previous = {id(b): a.series for a, b in pairwise(items) if a.series.input == b.series.input}
    judged = [item for item in items if not any(item.series is series for series in pixels)]

    def describe(item: Scored, extent: str) -> dict[str, Any]:
        return _describe(evidence, item.series, previous.get(id(item)), extent)

    outcome = outcome_of(evidence, Stage.ACTIVATIONS, judged, describe)
    outcome.gaps += [Gap(stage=Stage.ACTIVATIONS, location=keys.split(k)[0], reason=why) for k, why in blind.items()]
    outcome.gaps += [*_gaps(evidence), *paths.gaps(evidence)]
    outcome.measures["paths"] = paths.taken(evidence)
    layers = [
        point.layer for point in evidence.plan.points if not point.tower and keys.join(point.name, "out") in blind
    ]
    outcome.measures |= mostly_unjudged(layers, evidence.plan.layers or 0)
    return outcome


def _describe(evidence: Evidence, series: Series, before: Series | None, extent: str) -> dict[str, Any]:
    """Return the fields of the finding for a diverging series. `before` is the previous series of the same input."""
    point = evidence.plan.point_of(series.point)
    assert point is not None
    if series.side == "out":
        code, headline = _OUTPUTS[point.kind]
        built_by = evidence.built_by(point.name)
        message = f"{headline}\n{extent}" + (f"\nBuilt by {built_by}" if built_by else "")
        return {"code": code, "location": point.name, "message": message, "built_by": built_by}
    earlier = evidence.plan.point_of(before.point) if before else None
    if not point.tower and (earlier is None or earlier.tower):
        kinds = " and ".join(f"the {kind}'s" for kind in evidence.input(series.input).media_by_kind)
        merged = f", with {kinds} features merged in," if kinds else ""
        message = f"The embeddings that enter the first layer{merged} differ.\n{extent}"
        message += _token_types(evidence, series)
        return {"code": Code.EMBEDDINGS, "location": evidence.plan.embedding, "layer": None, "message": message}
    holder = evidence.plan.point_of((earlier and earlier.block) or point.block or point.name)
    assert holder is not None
    since = f" It was last compared at {earlier.name}, so the fault lies between the two." if earlier else ""
    since += parallel.handover(evidence, earlier.name, point.name) if earlier else ""
    message = f"The value that reaches {point.name} differs.{since}\n{extent}"
    return {"code": Code.BETWEEN_MODULES, "location": holder.name, "layer": holder.layer, "message": message}


def _token_types(evidence: Evidence, series: Series) -> str:
    """Return a line for the message if just the tokens of a pair's second text differ."""
    types = evidence.input(series.input).token_types
    wrong = {series.positions[row] for row in rule.score(series, evidence.plan.dtype).wrong}
    if not types or wrong != {position for position, kind in enumerate(types) if kind}:
        return ""
    return "\nThose are just the tokens of the pair's second text, so the engine drops or changes the token types."


def _gaps(evidence: Evidence) -> Iterator[Gap]:
    def gap(point: str, reason: str) -> Gap:
        inside = " It is judged with its block." if evidence.block_of(point) != point else ""
        return Gap(stage=Stage.ACTIVATIONS, location=point, reason=reason + inside)

    found = {point for aligned in evidence.aligned for point in aligned.modules}
    unaligned = {point: reason for aligned in evidence.aligned for point, reason in aligned.unaligned.items()}
    yield from (gap(point, reason) for point, reason in unaligned.items() if point not in found)
    yield from (gap(point, f"It was {LEFT_OUT}.") for point in evidence.plan.left_out)
    explained = {other.location for other in evidence.replay.gaps} | {*evidence.plan.left_out}
    for point, what in evidence.replay.silent.items():
        if point in found and point not in explained:
            yield gap(point, f"The engine did not show {what}: the module is fused away, or was not called.")
    for key in sorted(evidence.misaligned):
        point, side = keys.split(key)
        yield gap(point, f"Its {side}put means something else in the engine, though what follows from it agrees.")
    for mismatch in evidence.replay.mismatches:
        if mismatch.side in ("in", "out"):
            yield gap(mismatch.point, f"Its {mismatch.side}put has another shape in the engine.")
