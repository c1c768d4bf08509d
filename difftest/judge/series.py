"""Turn scored series into findings, for the stages that compare values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from difftest.findings import Code, Finding, Stage
from difftest.judge import lora_inputs, parallel, paths, sizes, speculation
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.judge.rule import Score
from difftest.trace import keys
from difftest.trace.capture import CROSS_KINDS
from difftest.trace.replay import Series

CACHES = {
    "key": "keys",
    "value": "values",
    "latent": "latent rows",
    "conv": "conv state",
    "state": "recurrent state",
    "cross-key": "cross-attention keys",
    "cross-value": "cross-attention values",
}
"""Each `Series.side` that is a cache, with its name in messages."""


@dataclass(frozen=True)
class Scored:
    series: Series
    score: Score


Describe = Callable[[Scored, str], dict[str, Any]]
"""A function from a series and the text of its extent to the finding's code, location and message."""


def outcome_of(evidence: Evidence, stage: Stage, scored: list[Scored], describe: Describe) -> Outcome:
    """Return one finding for each tensor that diverges, based on the input that shows it first.

    A tensor that is merely wrong for one input and NaN for another gets a finding for each.
    """
    outcome, earliest = Outcome(compared=len(scored)), dict[tuple[str, bool], tuple[Moment, Scored]]()
    by_key: dict[str, list[Scored]] = {}
    for item in scored:
        series, row = item.series, item.score.first
        by_key.setdefault(series.key, []).append(item)
        if row is None:
            continue
        position = 0 if series.side in CROSS_KINDS else series.positions[row]  # every token reads every frame
        when = evidence.moment(series.input, series.steps[row], series.order, position, cache=series.side in CACHES)
        kind = series.key, item.score.finite
        if kind not in earliest or when < earliest[kind][0]:
            earliest[kind] = when, item
    for when, item in earliest.values():
        series, point = item.series, evidence.plan.point_of(item.series.point)
        tower = point is not None and point.tower
        phase = "prefill" if tower else evidence.phase(series.input, when.position)
        phase = "decode" if when.step else phase  # a cached row of the prompt can be corrupted later
        fields: dict[str, Any] = {
            "layer": series.layer,
            "position": None if tower or series.side in CROSS_KINDS else when.position,
            "quotes_input": True,
        }
        unit = "row" if tower else "frame" if series.side in CROSS_KINDS else "position"
        fields |= describe(item, f'Input "{series.input}", {phase}: {_extent(item, unit)}.')
        if not tower and (shown := _by_path(evidence, by_key[series.key])):
            fields["message"] += f"\n{shown}"
        diverging = {one.series.input for one in by_key[series.key] if one.score.first is not None}
        if place := parallel.where(evidence, series, diverging):
            fields["message"] += f"\n{place}"
        for line in lora_inputs.in_words(evidence, series, diverging, (one.series.input for one in by_key[series.key])):
            fields["message"] += f"\n{line}"
        if shown := speculation.in_words(evidence, ((one.series, one.score.wrong) for one in by_key[series.key])):
            fields["message"] += f"\n{shown}"
        fields["sizes"] = sizes.of_series(evidence, ((one.series, one.score) for one in by_key[series.key]))
        fields["code"] = fields["code"] if item.score.finite else Code.NOT_FINITE
        outcome.timed.append((when, Finding(stage=stage, at_fault="engine", phase=phase, input=series.input, **fields)))
    if clean := [item for item in scored if item.score.first is None]:
        worst = max(clean, key=lambda item: item.score.share)
        outcome.measures["clean_margin"] = {
            "rms": round(max(item.score.rms for item in clean), 3),
            "token": round(max(item.score.token for item in clean), 3),
            "worst": " ".join(keys.split(worst.series.key)),
        }
    return outcome


def with_effect(cause: Finding, effect: Finding) -> Finding:
    """Return `cause` with the input, phase and position of `effect`, and a line of message that gives them."""
    at = "" if effect.position is None else f", position {effect.position}"
    message = f'{cause.message}\nIt shows at {effect.location}: input "{effect.input}", {effect.phase}{at}.'
    cause = replace(cause, phase=effect.phase, input=effect.input, position=effect.position)
    return replace(cause, message=message, quotes_input=True)


def _by_path(evidence: Evidence, items: list[Scored]) -> str:
    """Say which serving paths show the divergence."""
    showing, seen = set(), set()
    for item in items:
        taken = {step: paths.path_of(evidence, item.series.input, step) for step in set(item.series.steps)}
        seen |= set(taken.values())
        showing |= {taken[item.series.steps[row]] for row in item.score.wrong}
    return paths.in_words(showing, seen) if showing else ""


def _extent(item: Scored, unit: str) -> str:
    """Say where the series starts to diverge, and by how much."""
    series, row = item.series, item.score.first
    assert row is not None
    first = series.positions[row]
    text = f"from {unit} {first} it is {item.score.size}"
    if row >= len(series.positions) - series.rejected:
        text = f"for a rejected draft at {unit} {first} it is {item.score.size}"
    # A cache row appears a second time if a later step changed it.
    elif first in series.positions[:row]:
        text = f"{unit} {first} was written correctly and changed later; it is {item.score.size}"
    elif row:
        start, end = series.positions[0], series.positions[row - 1]
        text = f"{unit}s {start}-{end} agree; {text}" if start < end else f"{unit} {start} agrees; {text}"
    if series.factor is not None:
        text += f". It is {series.factor:.4g} times the reference's"
    return text + ("" if series.rank is None else f". Seen on rank {series.rank}")
