"""Run the reference over one rollout, and score its tokens by any formula."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from difftest.engines.hf import encoding
from difftest.observe.rollouts import ROWS, log_probabilities
from difftest.reference.model import ReferenceModel, upcasting
from difftest.reference.routing import Choice, logit_noise, watch_routers
from difftest.reference.tables import packed
from difftest.trace.logprob_gaps import Gaps, Limits
from difftest.trace.plan import Plan
from difftest.trace.rollouts import Formula, Rollout, Scores

_NEAR_TIE, _LEAST_MARGIN = 6.0, 1e-5
"""A choice of experts can flip if its margin is within this many times the rounding of the router's logits."""


class RolloutPass:
    """The reference's logits for one rollout, in float32 and in `dtype`."""

    def __init__(
        self, reference: ReferenceModel, plan: Plan, rollout: Rollout, adapter: str | None, dtype: str
    ) -> None:
        self.rollout, self.dtype, self._first = rollout, dtype, max(0, len(rollout.prompt) - 2)
        self._exact, exact = self._run(reference, plan, adapter, "float32")
        self._rounded, rounded = (
            (self._exact, exact) if dtype == "float32" else self._run(reference, plan, adapter, dtype)
        )
        near, flipped = torch.zeros(2, len(rollout.prompt) + len(rollout.completion), dtype=torch.bool)
        for point in exact.keys() & rounded.keys():
            near |= exact[point].margin <= (_NEAR_TIE * logit_noise(exact[point], rounded[point])).clamp(_LEAST_MARGIN)
            flipped |= (exact[point].chosen != rounded[point].chosen).any(1)
        self.near_ties, self.flips = (
            rows[len(rollout.prompt) - 1 : -1].nonzero()[:, 0].tolist() for rows in (near | flipped, flipped)
        )

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the float32 logits [rows, vocabulary] at these positions of the sequence."""
        return self._exact[rows - self._first]

    def scores(self, formula: Formula) -> Scores:
        found = torch.full((3, len(self.rollout.completion)), torch.nan)
        for part in torch.tensor(self.rollout.sources(formula), dtype=torch.long).view(-1, 3).split(ROWS):
            at, rows, tokens = part.unbind(1)
            found[0, at], found[2, at] = log_probabilities(self.logits(rows), tokens, formula)
            same = self._rounded is self._exact
            found[1, at] = (
                found[0, at] if same else log_probabilities(self._rounded[rows - self._first], tokens, formula)[0]
            )
        return Scores(formula=formula, reference=packed(found[0]), rounded=packed(found[1]), slack=packed(found[2]))

    def compare(self, values: Sequence[float], scores: Scores) -> tuple[Gaps, Limits]:
        """Return the gaps between `values` and the reference, and the limits that this rollout's rounding gives."""
        gaps = Gaps.of(self.rollout, scores, values, scores.reference)
        return gaps, Limits.of(gaps, self.dtype, scores.formula.temperature)

    def _run(
        self, reference: ReferenceModel, plan: Plan, adapter: str | None, dtype: str
    ) -> tuple[torch.Tensor, dict[str, Choice]]:
        model, ids = reference.model(dtype), self.rollout.prompt + self.rollout.completion
        with (
            torch.no_grad(),
            upcasting(model),
            watch_routers(model, plan.points, len(ids)) as routers,
            reference.adapter(adapter),
        ):
            logits = encoding.logits(model, ids, {})[0, self._first :].cpu()
        return logits, {name: choice for name, router in routers.items() if (choice := router.choice(None))}
