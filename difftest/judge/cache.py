"""The cache stage: compare the kinds, shapes and contents of each layer's K/V, latent, conv and recurrent state."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from difftest.checkpoint.keys import keys_with_value
from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import activations, rule
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.judge.quantised import mostly_unjudged
from difftest.judge.series import CACHES, Scored, outcome_of
from difftest.trace import keys
from difftest.trace.capture import CacheShape
from difftest.trace.plan import LEFT_OUT

_UNRELATED = 0.5
"""The median error from which a cache is considered unrelated to the reference's."""
_AT_LOAD = -1
"""The `Moment.step` of a finding that precedes the first step."""


def judge(evidence: Evidence) -> Outcome:
    dtype = evidence.plan.dtype
    # An engine may keep a cache in a narrower dtype than the model's.
    items = [Scored(s, rule.score(s, rule.coarser(dtype, s.dtype))) for s in evidence.replay.series if s.side in CACHES]
    blind = activations.blind_sides(evidence)
    unmodelled = {item.series.key for item in items if keys.join(item.series.point, "out") in blind}
    items = [Scored(item.series, rule.gross(item.series)) if item.series.key in unmodelled else item for item in items]
    agreeing = _agreeing_in_decode(evidence)
    unknown_layouts = _in_unknown_layouts(items, agreeing)
    judged = [
        item
        for item in items
        if item.series.key not in unknown_layouts and keys.join(item.series.point, "in") not in evidence.misaligned
    ]
    outcome = outcome_of(evidence, Stage.CACHE, judged, _describe)
    shapes = [*{str(shape): shape for ready in evidence.ready for shape in ready.caches}.values()]
    harmless = _harmless(evidence, shapes, agreeing)
    for shape in shapes:
        outcome.compared += shape.expected is not None
        if shape.expected is not None and _sizes(shape.expected) != _sizes(shape.allocated):
            finding = _shape_finding(evidence, shape)
            if shape in harmless:  # padding, or a device-specific layout that difftest does not know
                finding = replace(
                    finding, severity="warning", message=f"{finding.message}\nDecode agrees all the same."
                )
            outcome.timed.append((Moment(_AT_LOAD, shape.layer, False, 0, False, 0), finding))
    outcome.measures["shapes"] = _shape_table(evidence, shapes)
    outcome.gaps += _gaps(evidence, items, shapes, unknown_layouts)
    for point in dict.fromkeys(keys.split(key)[0] for key in sorted(unmodelled)):
        outcome.gaps.append(Gap(stage=Stage.CACHE, location=point, reason=blind[keys.join(point, "out")]))
    if evidence.replay.series and not evidence.capture_crashed:
        layers = {int(layer) for layer in evidence.plan.cache_shapes}
        seen = {item.series.layer for item in judged if item.series.key not in unmodelled}
        outcome.measures |= mostly_unjudged(layers - seen, len(layers))
    return outcome


def _describe(item: Scored, extent: str) -> dict[str, Any]:
    series = item.series
    message = f"The cached {CACHES[series.side]} of layer {series.layer} and the reference's differ.\n{extent}"
    return {"code": Code(f"cache-{series.side}"), "location": series.point, "message": message}


def _agreeing_in_decode(evidence: Evidence) -> set[str]:
    """Return the points whose outputs all agreed and include a decode step, which reads the cache."""
    if evidence.plan.reference is None or evidence.capture_crashed:
        return set()
    outputs = [item for item in activations.scored(evidence) if item.series.side == "out"]
    decoded = {i.series.point for i in outputs if i.series.positions[-1] >= len(evidence.input(i.series.input).ids)}
    return decoded - {item.series.point for item in outputs if item.score.first is not None}


def _harmless(evidence: Evidence, shapes: list[CacheShape], agreeing: set[str]) -> list[CacheShape]:
    """Return the cache shapes with which decode is correct.

    A layer that was left out of the capture qualifies if its block agrees and a captured layer with the same shapes
    does too.
    """
    plan = evidence.plan
    right = [shape for shape in shapes if plan.cache_point(shape.layer, shape.kind) in agreeing]
    forms = [(shape.kind, shape.expected, shape.allocated) for shape in right]
    unseen = {part for block, parts in plan.left_out_parts().items() if block in agreeing for part in parts}
    return right + [
        shape
        for shape in shapes
        if plan.cache_point(shape.layer, shape.kind) in unseen
        and (shape.kind, shape.expected, shape.allocated) in forms
    ]


def _in_unknown_layouts(items: list[Scored], agreeing: set[str]) -> set[str]:
    """Return the keys of caches that do not resemble the reference's, although every decode step agreed."""
    alike = {i.series.key for i in items if not i.score.finite or statistics.median(i.series.error) < _UNRELATED}
    return {item.series.key for item in items if item.series.point in agreeing} - alike


def _sizes(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _shape_finding(evidence: Evidence, shape: CacheShape) -> Finding:
    """Return the finding for a cache whose allocated shape is not the one that its layer expects."""
    assert shape.expected is not None
    lines = [
        f"Layer {shape.layer} expects its {CACHES[shape.kind]} as {shape.expected}, "
        f"and the engine allocated {shape.allocated}."
    ]
    if held := evidence.plan.cache_shapes.get(str(shape.layer), {}).get(shape.kind):
        lines.append(f"The reference holds {held}.")
    key, config = None, evidence.config
    for sizes in dict.fromkeys(
        pair for pair in zip(shape.expected, shape.allocated, strict=False) if len(set(pair)) > 1
    ):
        for whose, size in zip(("layer's", "pool's"), sizes, strict=True):
            # Under tensor parallelism a rank holds only its shard of the heads.
            shards = len(evidence.ready) // (evidence.parallel.pipeline * evidence.parallel.data)
            names = keys_with_value(config, size) or keys_with_value(config, size * max(1, shards))
            names = [name for name in names if any(word in name for word in ("head", "state", "conv", "rank"))] or names
            if names:
                key = key or names[0]
                lines.append(f"The {whose} {size} is the config's {' or '.join(names)}.")
    return Finding(
        code=Code.CACHE_SHAPE,
        at_fault="engine",
        stage=Stage.CACHE,
        location=evidence.plan.cache_point(shape.layer, shape.kind),
        layer=shape.layer,
        file=key and "config.json",
        key=key,
        message="\n".join(lines),
    )


def _shape_table(evidence: Evidence, shapes: list[CacheShape]) -> list[dict[str, Any]]:
    """Return the report's table of cache shapes. Layers with the same shapes share a row."""
    rows: dict[str, dict[str, Any]] = {}
    for shape in shapes:
        held = evidence.plan.cache_shapes.get(str(shape.layer), {})
        reference = held.get(shape.kind)
        if shape.kind == "latent" and held.get("key", [0])[0] == 1:
            reference = [1, held["key"][-1] + held["value"][-1]]
        row = {"kind": shape.kind, "reference": reference, "allocated": shape.allocated, "expected": shape.expected}
        rows.setdefault(str(row), {**row, "layers": []})["layers"].append(shape.layer)
    return [*rows.values()]


def _gaps(
    evidence: Evidence, items: list[Scored], shapes: list[CacheShape], unknown_layouts: set[str]
) -> Iterator[Gap]:
    def gap(point: str | None, reason: str) -> Gap:
        return Gap(stage=Stage.CACHE, location=point, reason=reason)

    for key in sorted(unknown_layouts):
        point, kind = keys.split(key)
        yield gap(point, f"The engine keeps its {CACHES[kind]} in a form that difftest does not know. Decode agrees.")
    mismatches = [mismatch for mismatch in evidence.replay.mismatches if mismatch.side in CACHES]
    for found in mismatches:
        yield gap(
            found.point,
            f"The engine holds its {CACHES[found.side]} as {found.engine}, the reference as {found.reference}.",
        )
    if not evidence.replay.series or evidence.capture_crashed:
        return
    seen: set[tuple[int | None, str]] = {(item.series.layer, item.series.side) for item in items}
    seen |= {(mismatch.layer, mismatch.side) for mismatch in mismatches}
    left_out = set(evidence.plan.left_out)
    planned = [(int(layer), kind) for layer, kinds in evidence.plan.cache_shapes.items() for kind in kinds]
    for layer, kind in [*planned, *((shape.layer, shape.kind) for shape in shapes)]:
        if (writer := evidence.plan.cache_point(layer, kind)) in left_out:
            seen.add((layer, kind))
            yield gap(writer, f"It was {LEFT_OUT}.")
    for layer, kind in planned:
        if not {(layer, kind), (layer, "latent")} & seen:
            yield gap(evidence.plan.cache_point(layer, kind), f"The engine did not show its {CACHES[kind]}.")
    for shape in shapes:
        if (shape.layer, shape.kind) not in seen:
            holder = evidence.plan.cache_point(shape.layer, shape.kind)
            yield gap(holder, f"The reference has no counterpart to the engine's {CACHES[shape.kind]}.")
