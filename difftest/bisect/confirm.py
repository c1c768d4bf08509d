"""Put the reference's values into the running engine where it is blamed, and see whether the logits recover."""

from __future__ import annotations

import math
from dataclasses import dataclass

from difftest.bisect.journal import Journal
from difftest.bisect.localise import Blame
from difftest.bisect.probes import Prober
from difftest.judge import rule
from difftest.trace.replay import Series

_ONE_BY_ONE = 4
"""With more faults than this, the first is mended alone, and then all together."""
_CLEARLY_LESS = 2.0


@dataclass(frozen=True)
class Logits:
    error: float
    """RMS, against the reference running alone."""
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


def prove(prober: Prober, journal: Journal, blames: list[Blame]) -> bool:
    """Fills in each fault's proof. Returns whether the logits agree once all are mended."""
    replaceable = [blame for blame in blames if blame.interventions]
    for blame in blames:
        blame.fault.confirmed = False
        blame.fault.proof = "Not confirmed: difftest cannot put the reference's value in at this place."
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
        journal.tell(_asked(replaceable[:count]), str(logits), resumed=resumed)
    for number, blame in enumerate(replaceable, 1):
        blame.fault.confirmed, blame.fault.proof = verdict(results, number)
    return results[counts[-1]].agree


def verdict(results: dict[int, Logits], number: int) -> tuple[bool, str]:
    """For the fault with this number, counted from 1. `results`: how many of the first were mended -> the logits."""
    before, last = results[0], max(results)

    def recovered(logits: Logits) -> bool:
        # Many layers of 16-bit rounding can cover a fault that mending still visibly removes.
        return logits.agree and (not before.agree or before.error > _CLEARLY_LESS * logits.error)

    enough = next((count for count, logits in results.items() if recovered(logits)), None)
    if enough is None and before.agree:
        return False, f"Not confirmed: even with nothing mended, {before}. In float32 it may show."
    if enough is None:
        return False, f"Not confirmed: with the reference's value put in {_places(last)}, {results[last]}."
    if number > enough:
        return False, "Not confirmed: the logits recover without mending it."
    change = f"from {before.error:.2g}" if math.isfinite(before.error) else "from none that are finite"
    return True, (
        f"Confirmed: with the reference's value put in {_places(enough)}, "
        f"the logits recover. Their error goes {change} to {results[enough].error:.2g}."
    )


def _places(count: int) -> str:
    return "here" if count == 1 else f"at {'both' if count == 2 else f'all {count}'} places"


def _asked(mended: list[Blame]) -> str:
    if len(mended) > _ONE_BY_ONE:
        return f"Mend all {len(mended)} places"
    if not mended:
        return "Mend nothing"
    return f"Mend {'also ' * (len(mended) > 1)}{mended[-1].fault.part} of {mended[-1].fault.within}"
