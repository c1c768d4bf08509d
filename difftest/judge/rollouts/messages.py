"""Write the finding for each cause of a dump's mismatch."""

from __future__ import annotations

import json
import statistics
from collections import Counter

import numpy as np

from difftest.findings import Code, Finding, Stage
from difftest.judge import sizes
from difftest.judge.rollouts import figures
from difftest.judge.rollouts.causes import Causes, fresh
from difftest.judge.rollouts.figures import Ratios
from difftest.trace.rollouts import SAMPLER, Formula, Rollout, Rollouts

_SHIFTS = {
    (1, 1): "each token has the value of the token after it",
    (-1, -1): "each token has the value of the token before it",
    (1, 0): "each token is looked up in the logits of its own position, not of the one before",
    (-1, 0): "each token is looked up in the logits of two positions before, not one",
    (0, 1): "each row of logits is read at the token after the one that it predicts",
    (0, -1): "each row of logits is read at its own input token, not at the one that it predicts",
}
_UNRELATED = 0.3
_LIKE_BFLOAT16 = 3.0


def finding(code: Code, causes: Causes, rollouts: Rollouts) -> Finding:
    return _Writer(code, causes, rollouts).finding()


def in_words(formula: Formula) -> str:
    parts = [f"top-k {formula.top_k}"] if formula.top_k else []
    return " and ".join([*parts, f"top-p {formula.top_p:g}"] if formula.top_p < 1 else parts)


class _Writer:
    def __init__(self, code: Code, causes: Causes, rollouts: Rollouts) -> None:
        self._code, self._causes, self._all, self._group = code, causes, rollouts, causes.found[code]
        self._sampler = causes.key == SAMPLER
        self._whose = f"The {'dump' if self._sampler else 'trainer'}'s log-probabilities"
        self._where = f"in {len(self._group):,} of {len(causes.rollouts):,} rollouts"
        self._formula = Counter(map(causes.formula, self._group)).most_common(1)[0][0]
        self._before = Ratios.of(self._group, lambda one: fresh(one.scores[0]), self._logged)
        self._after = Ratios.of(self._group, lambda one: fresh(one.scores[causes.index(one)]), self._logged)
        self._place: tuple[Rollout, int | None] = self._group[0], None

    def finding(self) -> Finding:
        lines = {
            Code.DUMP_SHIFTED: self._shifted,
            Code.DUMP_TEMPERATURE: self._temperature,
            Code.DUMP_TRUNCATED: self._truncated,
            Code.DUMP_RETOKENISED: self._retokenised,
            Code.DUMP_MASK: self._mask,
            Code.DUMP_TOKENS: self._tokens,
            Code.DUMP_STALE_WEIGHTS: self._weights,
        }[self._code]()
        rollout, at = self._place
        return Finding(
            code=self._code,
            at_fault="dump",
            stage=Stage.OUTPUT,
            key=self._causes.key,
            input=rollout.name,
            position=None if at is None else len(rollout.prompt) + at,
            message="\n".join(lines),
            sizes=sizes.of_figure(self._before.mean_gap),
        )

    def _logged(self, rollout: Rollout) -> list[float]:
        return list(rollout.logged[self._causes.key].values)

    def _gain(self) -> str:
        return f"Allowing for that, k3 KL to a fresh engine falls from {self._before.k3:.2g} to {self._after.k3:.2g}."

    def _token(self, rollout: Rollout, at: int) -> str:
        self._place = rollout, at
        before, text, _ = (json.dumps(part, ensure_ascii=False) for part in figures.in_context(self._all, rollout, at))
        ours = fresh(rollout.scores[self._causes.index(rollout)])[at]
        return f"{text} after {before} has {self._logged(rollout)[at]:.4g}, where a fresh engine gives {ours:.4g}"

    def _worst(self) -> str:
        rollout, gaps = max(((one, self._causes.remaining(one)) for one in self._group), key=lambda p: p[1].gap.max())
        return f"The worst token: {self._token(rollout, int(gaps.at[gaps.gap.argmax()]))}."

    def _shifted(self) -> list[str]:
        how = _SHIFTS[self._formula.row, self._formula.token]
        fix = "The logits at position i predict token i + 1. Check where the values are gathered, sliced and padded."
        return [f"{self._whose} are shifted by one {self._where}: {how}.", self._gain(), fix]

    def _temperature(self) -> list[str]:
        found = round(statistics.median(self._causes.formula(one).temperature for one in self._group), 2)
        stated, is_stated = self._group[0].scores[0].formula.temperature, self._group[0].sampling is not None
        if found == 1:
            first = f"{self._whose} lack the temperature {self._where}: they fit 1, and the sampler's is {stated:g}."
            engines = " vLLM's do with logprobs_mode: processed_logprobs." if self._sampler else ""
            return [first, self._gain(), f"Both sides must divide the logits by it.{engines}"]
        other = f"the stated one is {stated:g}" if is_stated else "none is stated"
        return [
            f"{self._whose} have a temperature of {found:g} applied {self._where}, and {other}.",
            self._gain(),
            f"Both sides must divide the logits by it. If they do, say so: sampling: {{temperature: {found:g}}}",
        ]

    def _truncated(self) -> list[str]:
        return [
            f"{self._whose} are renormalised over the tokens that {in_words(self._formula)} keeps, {self._where}.",
            self._gain(),
            'Both sides must renormalise, or neither. If both do, state top_p and top_k under "sampling".',
        ]

    def _retokenised(self) -> list[str]:
        sites = [(at, one) for one in self._group if (at := one.logged[self._causes.key].retokenised_at) is not None]
        at, rollout = max(sites, key=lambda site: site[0])
        return [
            f"The text was retokenised {self._where}: {self._whose.lower()} belong to other ids than the dump's.",
            f"One agrees for {at:,} tokens. Then {self._token(rollout, at)}.",
            "That is the value of another token that spells the same text. Nothing after it can be compared.",
            "Train on the ids that the engine sampled. Do not decode them and tokenise the text again.",
        ]

    def _mask(self) -> list[str]:
        empty = [(one, self._causes.remaining(one).at[self._causes.placeholders(one)]) for one in self._group]
        return [
            f"{self._whose} are 0 or missing for {sum(len(at) for _, at in empty):,} tokens under the loss mask, "
            f"{self._where}. The other tokens agree.",
            f"The first: {self._token(empty[0][0], int(empty[0][1][0]))}.",
            "The mask may cover tokens that were not sampled, such as a tool's output, padding or an added end token.",
        ]

    def _tokens(self) -> list[str]:
        count = sum(int(self._causes.limits.outliers(self._causes.remaining(one)).sum()) for one in self._group)
        return [
            f"{self._whose} differ from a fresh engine's on {count:,} tokens, {self._where}. The other tokens agree.",
            self._worst(),
            "Look for tokens that were replaced after sampling, and for a penalty, a bias or a grammar.",
        ]

    def _weights(self) -> list[str]:
        lead = "look like those of stale weights" if self._sampler else "are not this checkpoint's"
        rounding = self._causes.limits.typical
        lines = [
            f"{self._whose} {lead} {self._where}: no offset or sampling setting explains them.",
            f"The mean gap to a fresh engine is {self._after.mean_gap:.2g} (k3 KL {self._after.k3:.2g}), where "
            f"rounding allows for {rounding:.2g}.",
            self._worst(),
        ]
        narrow = [self._all.bfloat16_gaps[one.name] for one in self._group if one.name in self._all.bfloat16_gaps]
        if narrow and self._after.mean_gap <= _LIKE_BFLOAT16 * statistics.fmean(narrow):
            lines[0] = f"{self._whose} come from a 16-bit dtype or from slightly stale weights, {self._where}."
            return [*lines, f"bfloat16 gives {statistics.fmean(narrow):.2g}. Run the case in the dump's own dtype."]
        if self._correlation() < _UNRELATED:
            lines.append("The two hardly correlate, so this may be another model, or the ids of other rollouts.")
        if not self._sampler:
            return [*lines, "The trainer had other weights, or its forward pass differs from transformers'."]
        return [
            *lines,
            "Check that the checkpoint is that of the dump's step, and that each update reached the engine and cleared "
            "its prefix cache. Quantised weights, a penalty or another prompt look the same.",
        ]

    def _correlation(self) -> float:
        pairs = [np.array([self._logged(one), fresh(one.scores[self._causes.index(one)])]) for one in self._group]
        values = np.hstack([pair[:, np.asarray(one.mask, bool)] for pair, one in zip(pairs, self._group, strict=True)])
        values = values[:, np.isfinite(values).all(0)]
        return float(np.corrcoef(values)[0, 1]) if values.shape[1] > 16 and values.std(1).all() else 1.0
