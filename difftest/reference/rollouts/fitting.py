"""Search for the offset, temperature and truncation under which the reference gives a dump's log-probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from difftest.observe.rollouts import LIKELIEST, kept_mass
from difftest.reference.rollouts.passes import RolloutPass
from difftest.trace.logprob_gaps import Gaps
from difftest.trace.rollouts import Formula, Scores

_OFFSETS = ((1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_TEMPERATURES = [step / 20 for step in range(2, 41)]
_TOP_P = torch.tensor([1.0, 0.995, *(step / 100 for step in range(99, 49, -1))])
_TOP_K = (0, 5, 10, 20, 30, 40, 50, 64, 100, 200)
_SAMPLE = 32
"""The tokens that the search is run on. Its result is then judged on all."""
_UNCERTAIN = -0.05
"""A token above this log-probability on both sides is near 0 by every formula, and so tells nothing."""
_LEAST_TOKENS = {"shift": 3, "temperature": 6, "truncation": 12}
_LEAST_FOR_A_PART = 16
_GAIN = 2.5
"""The factor by which a formula must narrow the gaps, if it does not close them. Some formulas fit by chance."""
_WORTH_A_SEARCH = 0.6
"""The share of the limit from which to search. Many rollouts together are held to a tighter limit than each alone."""


class Fit:
    """The search for one list of log-probabilities."""

    def __init__(self, run: RolloutPass, values: Sequence[float], stated: Scores) -> None:
        self._run, self._values, self._stated = run, np.asarray(values, float), stated
        uncertain = np.minimum(self._values, np.asarray(stated.reference)) < _UNCERTAIN
        self._telling = uncertain & np.asarray(run.rollout.mask, bool)
        self._floor = run.compare(values, stated)[1].typical / 4

    def best(self, hint: Formula | None = None) -> Scores:
        """Return the scores of the simplest formula that fits. `hint` is one that other rollouts of the dump share."""
        best, sampling = self._stated, self._run.rollout.sampling
        if sampling and sampling.truncates:
            best = min(best, self._run.scores(replace(sampling, temperature=best.formula.temperature)), key=self._loss)
        if self._settled(best):
            return best
        if hint and self._loss(hinted := self._run.scores(hint)) < self._loss(best) - math.log(1.2):
            return hinted
        for kind, formula in self._candidates(best.formula):
            if self._telling.sum() >= _LEAST_TOKENS[kind] and self._improves(found := self._run.scores(formula), best):
                best = found
            if self._settled(best):
                break
        return best

    def _candidates(self, stated: Formula) -> Iterator[tuple[str, Formula]]:
        """Yield formulas with ever more parameters, each with the kind of its last one."""
        # Temperature and truncation keep the order of the values, so the offset is found first, by correlation.
        offsets = [self._stated, *(self._run.scores(replace(stated, row=row, token=token)) for row, token in _OFFSETS)]
        closest = max(offsets, key=self._correlation).formula
        if closest.shifts:
            yield "shift", (stated := closest)
        if self._telling.sum() >= _LEAST_TOKENS["temperature"]:
            yield "temperature", self._search(stated, truncated=False)
            yield "truncation", self._search(stated, truncated=True)

    def _search(self, stated: Formula, *, truncated: bool) -> Formula:
        sources = torch.tensor([one for one in self._run.rollout.sources(stated) if self._telling[one[0]]])
        # The first tokens count most: past a token that was split anew, no formula fits.
        spread = torch.linspace(0, len(sources) - 1, _SAMPLE // 2).long()
        at, rows, tokens = sources[torch.cat([torch.arange(min(len(sources), _SAMPLE // 2)), spread]).unique()].unbind(
            1
        )
        logits, wanted = self._run.logits(rows), torch.tensor(self._values[at.numpy()]).float()
        chosen, top = logits.gather(1, tokens[:, None]), logits.topk(min(LIKELIEST, logits.shape[1])).values

        def attempt(temperature: float) -> tuple[float, Formula]:
            total = (logits / temperature).logsumexp(1, keepdim=True)
            cumulative = (top / temperature - total).exp().cumsum(1)
            options = [(_TOP_P, k) for k in _TOP_K] if truncated else [(torch.tensor([stated.top_p]), stated.top_k)]
            mass = torch.stack([kept_mass(cumulative, top_p, top_k) for top_p, top_k in options], 1)
            gaps = (chosen / temperature - total - wanted[:, None])[:, :, None] - mass.log()
            losses = (gaps.abs() + self._floor).log().mean(0).nan_to_num(math.inf)
            k, p = divmod(int(losses.argmin()), losses.shape[1])
            found = replace(
                stated, temperature=temperature, top_p=round(float(options[k][0][p]), 3), top_k=options[k][1]
            )
            return float(losses.min()), found

        loss, best = at_stated = attempt(stated.temperature)
        loss, best = min([at_stated, *map(attempt, _TEMPERATURES)], key=lambda tried: tried[0])
        for step in (0.01, 0.001, 0.0001):
            near = [round(best.temperature + step * n, 4) for n in range(-5, 6) if n]
            tried = min(map(attempt, near), key=lambda tried: tried[0])
            if tried[0] < loss - 0.15:  # else a round number fits as well
                loss, best = tried
        return best if loss < at_stated[0] - math.log(1.5) else at_stated[1]

    def _gaps(self, scores: Scores) -> Gaps:
        gaps = self._run.compare(self._values.tolist(), scores)[0]
        return gaps.where(self._telling[gaps.at])

    def _loss(self, scores: Scores) -> float:
        """Return the mean logarithm of the gaps, which a few large ones do not dominate."""
        gaps = np.abs(self._values - np.asarray(scores.reference))[self._gaps(scores).at]
        return float(np.log(np.nan_to_num(gaps, nan=1.0) + self._floor).mean()) if len(gaps) else math.inf

    def _correlation(self, scores: Scores) -> float:
        at = self._gaps(scores).at
        ranks = [values[at].argsort().argsort() for values in (self._values, np.asarray(scores.reference))]
        return float(np.corrcoef(*ranks)[0, 1]) if len(at) > 1 else -1.0

    def _settled(self, scores: Scores) -> bool:
        gaps, limits = self._run.compare(self._values.tolist(), scores)
        return limits.share(gaps) <= _WORTH_A_SEARCH

    def _improves(self, found: Scores, best: Scores) -> bool:
        gain, tokens = math.exp(self._loss(best) - self._loss(found)), int(self._telling.sum())
        if self._settled(found):
            return gain >= 1.3 + 3 / math.sqrt(tokens)
        return gain >= _GAIN and tokens >= _LEAST_FOR_A_PART
