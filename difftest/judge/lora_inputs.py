"""Tell from the inputs' series which adapters a difference depends on."""

from __future__ import annotations

from collections.abc import Iterable

from difftest.judge import rule
from difftest.judge.evidence import Evidence
from difftest.trace.lora import SwappedReplay
from difftest.trace.replay import Series

_CLEARLY = 1.25
"""Two replays can be told apart at a tensor if one error is beyond rounding, and this many times the other."""
_FAR_CLOSER = 4


def summary(evidence: Evidence, name: str, adapter: str | None) -> SwappedReplay:
    """Summarise one input's series in the evidence's replay, which ran it with `adapter`."""
    found = SwappedReplay(input=name, adapter=adapter)
    for series in (s for s in evidence.replay.series if s.input == name and s.key not in evidence.misaligned):
        found.errors[series.key] = max(found.errors.get(series.key, 0.0), rule.rms(series.error))
        if rule.score(series, evidence.plan.dtype).first is not None:
            found.differing.append(series.key)
    return found


def fitting(own: Evidence, swapped: Evidence, name: str) -> list[str]:
    """Return the keys of an input's series whose first wrong row in `own` is right in `swapped`.

    Only that row counts, since an engine that mixes up requests gives one a different adapter from step to step.
    """
    others = {(s.key, s.rank): s for s in swapped.replay.series if s.input == name}
    found = []
    for series in (s for s in own.replay.series if s.input == name):
        row, other = rule.score(series, own.plan.dtype).first, others.get((series.key, series.rank))
        if row is not None and other is not None and len(other.error) == len(series.error):
            right = row not in rule.score(other, own.plan.dtype).wrong
            found += [series.key] if right and _FAR_CLOSER * other.error[row] < series.error[row] else []
    return found


def first_wrong(evidence: Evidence) -> list[str]:
    """Return the inputs that have a series beyond rounding, in the order in which their first ones are reported."""
    moments = {}
    for series in evidence.replay.series:
        if series.key not in evidence.misaligned and (row := rule.score(series, evidence.plan.dtype).first) is not None:
            when = evidence.moment(series.input, series.steps[row], series.order, series.positions[row])
            moments[when] = series.input
    return [*dict.fromkeys(moments[when] for when in sorted(moments))]


def visible_at(evidence: Evidence, adapter: str) -> dict[str, bool]:
    """Return for each tensor that was also replayed without `adapter` whether the two replays can be told apart."""
    found: dict[str, bool] = {}
    for base in evidence.swapped:
        if base.adapter is None and evidence.input(base.input).adapter == adapter:
            own = summary(evidence, base.input, adapter)
            for key in base.errors.keys() & own.errors.keys():
                low, high = sorted((base.errors[key], own.errors[key]))
                beyond = key in base.differing or key in own.differing
                found[key] = found.get(key, False) or (beyond and not high <= _CLEARLY * low)
    return found


def named(adapter: str | None) -> str:
    return "the base model" if adapter is None else f'adapter "{adapter}"'


def in_words(evidence: Evidence, series: Series, showing: Iterable[str], seen: Iterable[str]) -> list[str]:
    """Return lines that say whose requests show a difference, and whose values the input of `series` has there.

    `showing` and `seen` are the inputs in which the tensor differs, and those in which it was compared.
    """
    if not evidence.plan.adapters:
        return []
    name, key = series.input, series.key
    order = [None, *(adapter.name for adapter in evidence.plan.adapters)]
    adapter_of = {planned.name: planned.adapter for planned in evidence.plan.inputs}
    wrong = {adapter_of[one] for one in showing}
    right = {adapter_of[one] for one in seen} - wrong

    def listed(adapters: set[str | None]) -> str:
        return ", ".join(named(adapter) for adapter in order if adapter in adapters)

    fits = [swapped for swapped in evidence.swapped if swapped.input == name and key in swapped.fitting]
    instead = f", and there it got the values of {named(fits[0].adapter)}" if fits else ""
    return [
        f"That request is for {named(adapter_of[name])}{instead}.",
        f"Shown by requests for: {listed(wrong)}." + (f" Not by those for: {listed(right)}." if right else ""),
    ]
