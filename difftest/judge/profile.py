"""Summarise the evidence for the report's figures and the gate. The summary is bounded and affects no verdict."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeVar

from difftest.judge import activations, paths, processor, routing, rule
from difftest.judge.evidence import Evidence
from difftest.judge.series import Scored
from difftest.trace.plan import PlannedInput

MAX_MODULES, MAX_ROWS, MAX_COLUMNS = 200, 40, 64
MAX_INPUTS, MAX_TOKENS = 3, 16
LEVELS = (0.1, 0.3, 1.0, 3.0, 10.0)
"""The heat map's thresholds. A cell counts those that its share of the limit exceeds, and is "." if it is empty."""

T = TypeVar("T")


@dataclass(frozen=True)
class _Tensor:
    item: Scored
    rows: Sequence[int]
    """The rows that count, which excludes a router's near ties."""

    @property
    def error(self) -> float:
        return rule.rms(rule.at(self.item.series.error, self.rows))


def profile(evidence: Evidence) -> dict[str, Any]:
    """Return the summary that is stored as ``measures["profile"]``."""
    # Without a replay the weaker rule decides, and figures based on the usual rule would contradict it.
    tensors = _judged(evidence) if evidence.plan.reference else []
    keys = {series.key for series in evidence.replay.series} - set(evidence.misaligned)
    seen = {series.input for series in evidence.replay.series}
    inputs = [planned for planned in evidence.plan.inputs if planned.name in seen]
    return {
        # Unlike the counts of `coverage`, these do not depend on how the engine scheduled its requests.
        "extent": {"inputs": len(inputs), "tokens": sum(len(p.all_ids) for p in inputs), "tensors": len(keys)},
        "paths": paths.taken(evidence),
        "depth": _depth(tensors, evidence.plan.dtype),
        "heat": _heat(evidence, tensors),
        "tokens": _tokens(evidence),
    }


def _judged(evidence: Evidence) -> list[_Tensor]:
    dtype = evidence.plan.dtype
    blind = activations.blind_sides(evidence)
    ties: dict[tuple[str, str], set[int]] = {}
    for routed in evidence.replay.routings:
        for name in {routed.point, evidence.block_of(routed.point)}:
            ties.setdefault((routed.input, name), set()).update(routing.ties(routed, dtype).excused)
    items = activations.scored(evidence)
    items += [Scored(s, rule.score(s, dtype)) for s in evidence.replay.series if s.side == "logits"]
    tensors = []
    for item in (item for item in items if item.series.key not in blind and item.series.key not in evidence.misaligned):
        excused = ties.get((item.series.input, item.series.point), set()) if item.series.side == "out" else set()
        if rows := rule.rows_without(item.series, excused):
            tensors.append(_Tensor(item, rows))
    return tensors


def _depth(tensors: list[_Tensor], dtype: str) -> list[dict[str, Any]]:
    """Return each module's worst score, in execution order. Beyond `MAX_MODULES`, neighbours merge into their worst."""
    by_point: dict[str, list[_Tensor]] = {}
    for tensor in tensors:
        by_point.setdefault(tensor.item.series.point, []).append(tensor)
    # Inputs with an image pass through more modules, so their `order` values are higher.
    ordered = sorted(by_point.values(), key=lambda group: max(tensor.item.series.order for tensor in group))
    ordered.sort(key=lambda group: group[0].item.series.side == "logits")
    marks = []
    for groups in _bins(ordered, MAX_MODULES):
        worst = max((tensor for group in groups for tensor in group), key=lambda tensor: tensor.item.score.share)
        series = worst.item.series
        noise = rule.score(replace(series, error=series.noise, gain=series.gain_noise), dtype).rms
        figures = {"share": worst.item.score.share, "noise": noise, "error": worst.error}
        marks.append(
            {"location": series.point, "side": series.side, "layer": series.layer}
            | {name: float(f"{value:.3g}") for name, value in figures.items()}
        )
    return marks


def _heat(evidence: Evidence, tensors: list[_Tensor]) -> dict[str, Any] | None:
    """Return the layer-by-position heat map of the input that diverges first, or else of the longest input."""
    text_points = {point.name for point in evidence.plan.points if not point.tower and point.layer is not None}
    tensors = [tensor for tensor in tensors if tensor.item.series.point in text_points]
    if not tensors:
        return None
    name = min(tensors, key=lambda tensor: _heat_priority(evidence, tensor)).item.series.input
    tensors = [tensor for tensor in tensors if tensor.item.series.input == name]
    columns = _bins(range(1 + max(max(tensor.item.series.positions) for tensor in tensors)), MAX_COLUMNS)
    column_of = {position: column for column, positions in enumerate(columns) for position in positions}
    rows = []
    for layers in _bins(sorted({tensor.item.series.layer or 0 for tensor in tensors}), MAX_ROWS):
        cells = [-1] * len(columns)
        for tensor in (tensor for tensor in tensors if (tensor.item.series.layer or 0) in layers):
            where = map(column_of.__getitem__, rule.at(tensor.item.series.positions, tensor.rows))
            for column, level in set(zip(where, _levels(tensor), strict=True)):
                cells[column] = max(cells[column], level)
        rows.append({"layer": layers[0], "cells": "".join("." if cell < 0 else str(cell) for cell in cells)})
    size = {"positions": len(column_of), "bin": len(columns[0]), "prompt": len(evidence.input(name).ids)}
    return {"input": name, **size, "levels": list(LEVELS), "rows": rows}


def _heat_priority(evidence: Evidence, tensor: _Tensor) -> tuple[float, ...]:
    """Return a sort key that puts the earliest divergence first, and then the longest clean series."""
    series, first = tensor.item.series, tensor.item.score.first
    if first is None:
        return math.inf, -len(series.positions)
    return astuple(evidence.moment(series.input, series.steps[first], series.order, series.positions[first]))


def _levels(tensor: _Tensor) -> list[int]:
    """Return each row's heat level. Only rows that the rule found wrong are shown above the limit."""
    series, score, typical = tensor.item.series, tensor.item.score, tensor.error
    scale = score.rms / typical if score.finite and typical else 0.0
    within = LEVELS.index(1.0)
    if score.finite and not score.wrong:
        return [bisect.bisect_left(LEVELS, error * scale, 0, within) for error in rule.at(series.error, tensor.rows)]
    levels = []
    for row in tensor.rows:
        error = series.error[row]
        level = bisect.bisect_left(LEVELS, error * scale) if math.isfinite(error) else len(LEVELS)
        levels.append(max(level, within + 1) if row in score.wrong else min(level, within))
    return levels


def _tokens(evidence: Evidence) -> list[dict[str, Any]]:
    """Return both sides' ids around each input's first difference. Inputs that differ come first."""
    pairs = [(planned, ids) for planned in evidence.plan.inputs if (ids := _engine_ids(evidence, planned))]
    text = {int(token): piece for token, piece in processor.token_text(evidence).items()}
    stretches = []
    for planned, ids in sorted(pairs, key=lambda pair: pair[0].ids == pair[1])[:MAX_INPUTS]:
        at = processor.first_difference(ids, planned.ids)
        start = 0 if ids == planned.ids else max(0, at - MAX_TOKENS // 4)
        ours, theirs = planned.ids[start : start + MAX_TOKENS], ids[start : start + MAX_TOKENS]
        stretches.append(
            {"input": planned.name, "differs_at": None if ids == planned.ids else at, "start": start}
            | {"reference": ours, "engine": theirs, "lengths": [len(planned.ids), len(ids)]}
            | {"text": {str(token): text[token][:40] for token in ours + theirs if text.get(token)}}
        )
    return stretches


def _engine_ids(evidence: Evidence, planned: PlannedInput) -> list[int] | None:
    if not planned.media:
        return evidence.processed.ids.get(planned.name)
    fed = processor.fed_ids(evidence, planned)
    if fed[: len(planned.ids)] == planned.ids:
        return planned.ids
    return None if fed == planned.ids[: len(fed)] else fed[: len(fed) - len(planned.decode_ids or ())]


def _bins(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = max(1, math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]
