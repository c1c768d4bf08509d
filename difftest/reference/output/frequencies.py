"""Test whether a request's draws fit their distributions, with a known bound on false alarms.

Each draw is tallied under a few events, such as "the most likely token was drawn". For each event, the likelihood of
the outcomes under other odds is divided by their likelihood under the right ones. If the sampler is right, that ratio
has a mean of at most 1, whatever the distributions were and however each depended on earlier draws. By Markov's
inequality it then exceeds `EVIDENCE` at most once in `EVIDENCE` times.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from difftest.reference.output.distribution import Distribution

EVIDENCE = 1e8
_ODDS = (1e-6, 1 / 30, 1 / 4, 1 / 2, 2, 4, 30, 1e6)
"""The factors by which a wrong sampler might change an event's odds."""


@dataclass(frozen=True)
class Outcome:
    happened: bool
    lowest: float
    highest: float
    """The bounds of the event's probability."""


class Tally:
    def __init__(self) -> None:
        self._outcomes: dict[str, list[Outcome]] = defaultdict(list)

    def add(self, token: int, expected: Distribution, previous: int | None, sibling: int | None) -> None:
        """Count one draw. `sibling` is the token of the request's previous sample at the same step."""
        ids, weights = np.arange(len(expected.scores)), np.exp(expected.scores - expected.scores.max())
        weights = np.where(expected.may_keep, weights, 0.0)
        cumulative = np.cumsum(weights)
        events = {
            "the most likely token": ids == weights.argmax(),
            "a token from the lower half of the ids": cumulative <= cumulative[-1] / 2,
            # The mean weight under the distribution itself, which splits the likelier tokens from the rest.
            "one of the less likely tokens": weights < (weights**2).sum() / cumulative[-1],
        }
        if previous is not None:
            events["the same token as in the step before"] = ids == previous
        if sibling is not None:
            events["the same token as another sample of the request"] = ids == sibling
        for name, tokens in events.items():
            self._outcomes[name].append(Outcome(bool(tokens[token]), *expected.chance(tokens)))

    def wrong(self) -> str | None:
        """Return the event whose frequency a correct sampler would not give, or None."""
        for name, outcomes in self._outcomes.items():
            if max(_log_ratio(outcomes, odds) for odds in _ODDS) > math.log(EVIDENCE):
                count, mean = sum(o.happened for o in outcomes), sum(o.lowest + o.highest for o in outcomes) / 2
                return (
                    f"The sampler drew {name} in {count} of {len(outcomes)} draws, "
                    f"and the request's parameters give {mean:.2g} on average."
                )
        return None


def _log_ratio(outcomes: list[Outcome], odds: float) -> float:
    total = 0.0
    for outcome in outcomes:
        chance = outcome.highest if odds > 1 else outcome.lowest  # whichever favours the engine
        total += outcome.happened * math.log(odds) - math.log(1 - chance + odds * chance)
    return total
