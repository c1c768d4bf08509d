"""Confirm faults by intervention: replace the engine's values with the reference's, and check the logits again."""

from __future__ import annotations

import math
from dataclasses import dataclass

from difftest.bisect.journal import Journal
from difftest.bisect.localise import Blame
from difftest.bisect.probes import Prober
from difftest.judge import rule
from difftest.trace.replay import Series

_ONE_BY_ONE = 4
"""With more faults than this, only two interventions are tried: at the first fault, and at all of them."""
_CLEARLY_LESS = 2.0


@dataclass(frozen=True)
class Logits:
    error: float
    """The RMS error against the reference running alone."""
    agree: bool

    @classmethod
    def of(cls, series: list[Series], dtype: str) -> Logits:
        errors = [error for one in series for error in one.error]
        agree = bool(errors) and all(rule.score(one, dtype).first is None for one in series)
        return cls(rule.rms(errors) if errors else math.nan, agree)

    def __str__(self) -> str:
        if not math.isfinite(self.error):
            return "the logits are missing or not finite"
        return f"the logits are off by {self.error:.2g}" + (", which is within rounding" if self.agree else "")


def confirm_all(prober: Prober, journal: Journal, blames: list[Blame]) -> bool:
    """Set each fault's `confirmed` and `proof`. Return whether the logits agree with every intervention applied."""
    replaceable = [blame for blame in blames if blame.interventions]
    for blame in blames:
        blame.fault.confirmed = False
        blame.fault.proof = "Not confirmed: difftest cannot replace the engine's value at this place."
    if not replaceable:
        return False
    counts = [*range(len(replaceable) + 1)] if len(replaceable) <= _ONE_BY_ONE else [0, 1, len(replaceable)]
    starts: dict[str, int] = {}
    for fault in (blame.fault for blame in replaceable):
        if fault.input is not None:
            starts[fault.input] = min(fault.position or 0, starts.get(fault.input, fault.position or 0))
    stages = [
        [intervention for blame in replaceable[:count] for intervention in blame.interventions] for count in counts
    ]
    measured, resumed = prober.logits(stages, starts)
    results = {count: Logits.of(series, prober.plan.dtype) for count, series in zip(counts, measured, strict=True)}
    for count, logits in results.items():
        journal.announce(_asked(replaceable[:count]), str(logits), resumed=resumed)
    for number, blame in enumerate(replaceable, 1):
        blame.fault.confirmed, blame.fault.proof = verdict(results, number)
    return results[counts[-1]].agree


def verdict(results: dict[int, Logits], number: int) -> tuple[bool, str]:
    """Return whether fault `number`, counted from 1, is confirmed, and the sentence that explains why.

    `results[n]` describes the logits with interventions at the first n faults.
    """
    before, last = results[0], max(results)

    def recovered(logits: Logits) -> bool:
        # 16-bit rounding over many layers can keep a fault within tolerance, but the error still drops without it.
        return logits.agree and (not before.agree or before.error > _CLEARLY_LESS * logits.error)

    enough = next((count for count, logits in results.items() if recovered(logits)), None)
    if enough is None and before.agree:
        return False, f"Not confirmed: even with no value replaced, {before}. Try --dtype float32."
    if enough is None:
        return False, f"Not confirmed: with the reference's value substituted {_places(last)}, {results[last]}."
    if number > enough:
        return False, "Not confirmed: the logits recover without replacing this value."
    change = f"from {before.error:.2g}" if math.isfinite(before.error) else "from non-finite"
    return True, (
        f"Confirmed: with the reference's value substituted {_places(enough)}, "
        f"the logits recover. Their error goes {change} to {results[enough].error:.2g}."
    )


def _places(count: int) -> str:
    return "here" if count == 1 else f"at {'both' if count == 2 else f'all {count}'} places"


def _asked(blames: list[Blame]) -> str:
    if len(blames) > _ONE_BY_ONE:
        return f"Replace the values at all {len(blames)} places"
    if not blames:
        return "No value replaced"
    return f"{'Also replace' if len(blames) > 1 else 'Replace'} {blames[-1].fault.part} of {blames[-1].fault.within}"
