"""Sort the rollouts whose logged values differ from a fresh engine's by what explains the difference."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from difftest.findings import Code
from difftest.trace.logprob_gaps import Gaps, Limits
from difftest.trace.rollouts import SAMPLER, TRAINER, Formula, Rollout, Scores

_SAME_TEMPERATURE, _SAME_TOP_P = 0.03, 0.02
_AGREED_BEFORE = 8
"""With this many agreeing tokens before it, one rollout shows retokenising. Otherwise many have to."""


@dataclass(frozen=True)
class Rule:
    """The comparison of a set of rollouts, with limits from the rounding of all of them."""

    rollouts: Sequence[Rollout]
    dtype: str

    def gaps(self, rollout: Rollout, index: int, values: Sequence[float], *, engine: bool = False) -> Gaps:
        scores = rollout.scores[index]
        return Gaps.of(rollout, scores, values, fresh(scores) if engine else scores.reference)

    def limits(self, index: Callable[[Rollout], int]) -> Limits:
        noise = Gaps.joined([self.gaps(one, index(one), one.scores[index(one)].reference) for one in self.rollouts])
        temperature = statistics.median(one.scores[index(one)].formula.temperature for one in self.rollouts)
        return Limits.of(noise, self.dtype, temperature)


def fresh(scores: Scores) -> Sequence[float]:
    """Return the engine's values, or the reference's if the engine gave none."""
    return scores.reference if scores.engine is None else scores.engine


def beyond(gaps: dict[str, Gaps], limits: Limits) -> set[str]:
    """Return the rollouts that differ alone, and all the others if they differ together."""
    alone = {name for name, one in gaps.items() if not limits.agree(one)}
    others = [one for name, one in gaps.items() if name not in alone]
    return set(gaps) if others and limits.share(Gaps.joined(others)) > 1 else alone


class Causes:
    """The causes for one key of the dump.

    A rollout counts against the dump only if it differs from both the engine and the reference. If it agrees with
    either, what is left lies between those two.
    """

    def __init__(self, rule: Rule, key: str) -> None:
        self.key, self.rollouts = key, [rollout for rollout in rule.rollouts if key in rollout.logged]
        self._rule = Rule(self.rollouts, rule.dtype)
        self.found: dict[Code, list[Rollout]] = defaultdict(list)
        self.intended: list[Rollout] = []
        """The rollouts whose formula is not the plain one, but the one that the case or the trainer has too."""
        self.differing = self._differing(self.rollouts, lambda rollout: 0)
        self.limits = self._rule.limits(self.index)
        for rollout in (rollout for rollout in self.differing if rollout.logged[key].fit):
            if not (codes := self._of_formula(rollout)):
                self.intended.append(rollout)
            for code in codes:
                self.found[code].append(rollout)
        self._sort_the_rest(self._differing(self.differing, self.index))

    def index(self, rollout: Rollout) -> int:
        """Return the index of the scores that the rollout's values are explained by."""
        return rollout.logged[self.key].fit if any(rollout is one for one in self.differing) else 0

    def formula(self, rollout: Rollout) -> Formula:
        return rollout.scores[self.index(rollout)].formula

    def remaining(self, rollout: Rollout) -> Gaps:
        """Return the gaps that the rollout's formula leaves, to the closer of the engine and the reference."""
        values, index = rollout.logged[self.key].values, self.index(rollout)
        return min(
            (self._rule.gaps(rollout, index, values, engine=side) for side in (True, False)), key=self.limits.share
        )

    def _differing(self, rollouts: Sequence[Rollout], index: Callable[[Rollout], int]) -> list[Rollout]:
        limits, rule = self._rule.limits(index), self._rule
        first, second = (
            beyond({r.name: rule.gaps(r, index(r), r.logged[self.key].values, engine=side) for r in rollouts}, limits)
            for side in (True, False)
        )
        return [rollout for rollout in rollouts if rollout.name in first and rollout.name in second]

    def _of_formula(self, rollout: Rollout) -> list[Code]:
        ours, stated = self.formula(rollout), rollout.sampling
        other = rollout.logged.get(TRAINER if self.key == SAMPLER else SAMPLER)
        theirs = other and rollout.scores[other.fit].formula
        codes = [Code.DUMP_SHIFTED] if ours.shifts else []
        if ours.temperature != rollout.scores[0].formula.temperature:
            shared = theirs and not stated and abs(theirs.temperature - ours.temperature) <= _SAME_TEMPERATURE
            codes += [] if shared else [Code.DUMP_TEMPERATURE]
        if ours.truncates:
            wanted = theirs or stated or Formula()
            same = abs(wanted.top_p - ours.top_p) <= _SAME_TOP_P and wanted.top_k == ours.top_k
            codes += [] if same and wanted.truncates else [Code.DUMP_TRUNCATED]
        return codes

    def _sort_the_rest(self, rest: list[Rollout]) -> None:
        sites = {one.name: at for one in rest if (at := one.logged[self.key].retokenised_at) is not None}
        if 3 * len(sites) < len(rest):  # a value may match another token's by chance
            sites = {name: at for name, at in sites.items() if at >= _AGREED_BEFORE}
        # Rounding hides the first split token in a few rollouts of a dump that was retokenised as a whole.
        all_of_them = 4 * len(sites) >= 3 * len(rest)
        for rollout in rest:
            self.found[Code.DUMP_RETOKENISED if rollout.name in sites else self._kind(rollout, all_of_them)].append(
                rollout
            )
        if Code.DUMP_STALE_WEIGHTS in self.found:  # other weights reach some rollouts more than others
            self.found[Code.DUMP_STALE_WEIGHTS] += self.found.pop(Code.DUMP_TOKENS, [])

    def placeholders(self, rollout: Rollout) -> np.ndarray:
        """Return a mask over `remaining` of the tokens that differ and have no real value in the dump."""
        gaps = self.remaining(rollout)
        values = np.asarray(rollout.logged[self.key].values)[gaps.at]
        return self.limits.outliers(gaps) & (np.isnan(values) | (values == 0))

    def _kind(self, rollout: Rollout, retokenised: bool) -> Code:
        gaps, empty = self.remaining(rollout), self.placeholders(rollout)
        values = np.asarray(rollout.logged[self.key].values)[gaps.at]
        if empty.any() and self.limits.agree(gaps.where(~np.isnan(values) & (values != 0))):
            return Code.DUMP_MASK
        if retokenised:
            return Code.DUMP_RETOKENISED
        only_some = self.limits.share(gaps) <= 0.6 and self.limits.outliers(gaps).any()
        return Code.DUMP_TOKENS if only_some else Code.DUMP_STALE_WEIGHTS
