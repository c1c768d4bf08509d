"""Compare an engine's log-probabilities with transformers'."""

from __future__ import annotations

import math
from dataclasses import dataclass

from difftest.judge import rule, served
from difftest.trace.hunt import Answer

Answers = dict[str, Answer]

LIMITS = {"float32": 4e-5} | {dtype: served.RATIO * served.FLOOR[dtype] for dtype in ("float16", "bfloat16")}
"""The gap that rounding may give. Clean tiny models in float32 stay under 1e-5."""
LEAST_EFFECT = 10 * LIMITS["float32"]
"""How much a variation must change the reference's own output."""


@dataclass(frozen=True)
class Gap:
    request: str
    phase: str
    size: float
    """The root mean square of the differences."""
    rows: list[tuple[int, float, float]]
    """Each position in the phase, with the two log-probabilities there."""

    def first_wrong(self) -> int:
        """Return the first position whose difference is not small beside the others."""
        return next((at for at, ours, theirs in self.rows if not abs(ours - theirs) < self.size / 4), 0)


def gaps(ours: Answers, theirs: Answers) -> list[Gap]:
    """Return the gap of each request and phase, in that order."""
    found = []
    for request, answer in ours.items():
        other = theirs[request]
        # Once the two choose different tokens, later positions have different inputs.
        same = [a == b for a, b in zip(answer.tokens, other.tokens, strict=False)]
        steps = [*same, False].index(False) + 1
        phases = {"prefill": (answer.prompt, other.prompt), "decode": (answer.output[:steps], other.output[:steps])}
        for phase, (left, right) in phases.items():
            if left or right:
                rows = [(at, a, b) for at, (a, b) in enumerate(zip(left, right, strict=False))]
                size = rule.rms([a - b for _, a, b in rows]) if len(left) == len(right) else math.inf
                found.append(Gap(request, phase, math.inf if math.isnan(size) else size, rows))
    return found


def largest(ours: Answers, theirs: Answers) -> float:
    return max((gap.size for gap in gaps(ours, theirs)), default=0.0)


@dataclass(frozen=True)
class Base:
    """The two sides' answers before any variation."""

    reference: Answers
    engine: Answers
    dtype: str

    def own_gap(self) -> Gap | None:
        """Return the first gap that rounding does not explain."""
        return next((gap for gap in gaps(self.engine, self.reference) if gap.size > LIMITS[self.dtype]), None)

    def new_gap(self, engine: Answers, reference: Answers) -> Gap | None:
        """Return the first gap of a variation that neither rounding nor a fault of the base explains."""
        before = gaps(self.engine, self.reference)
        unmoved = {gap.request for gap in before} - {gap.request for gap in gaps(engine, self.engine) if gap.size}
        moved = {gap.request for gap in gaps(reference, self.reference) if gap.size > LEAST_EFFECT}
        for gap in gaps(engine, reference):
            known = max((other.size for other in before if other.request == gap.request), default=0.0)
            # If the base is far off, a variation still shows when only transformers responds to it.
            if gap.size > LIMITS[self.dtype] and (gap.size > served.RATIO * known or gap.request in unmoved & moved):
                return gap
        return None
