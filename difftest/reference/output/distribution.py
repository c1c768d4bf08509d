"""What sampling parameters do to one row of logits. Every array is [vocabulary], in float64 or boolean."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from difftest.trace.sampling import OutputRequest, Rules, Sampling

_ROUNDING = 1e-5
"""The relative error allowed in a logit after a few operations in float32."""
_MASS_ROUNDING = 1e-4
"""The error allowed in a float32 sum of probabilities over the vocabulary."""


@dataclass(frozen=True)
class Distribution:
    """The distribution of one draw. Ties and rounding leave an engine some freedom in which tokens it keeps."""

    scores: np.ndarray
    """The logits after the bias, the penalties and the temperature."""
    must_keep: np.ndarray
    may_keep: np.ndarray

    def chance(self, tokens: np.ndarray) -> tuple[float, float]:
        """Return the lowest and the highest probability that a correct engine gives to the tokens of a mask."""
        weights = np.exp(self.scores - self.scores.max())

        def share(inside: np.ndarray, outside: np.ndarray, default: float) -> float:
            mine, others = weights[inside & tokens].sum(), weights[outside & ~tokens].sum()
            return float(mine / (mine + others)) if mine + others > 0 else default

        return share(self.must_keep, self.may_keep, 0.0), share(self.may_keep, self.must_keep, 1.0)


def penalised(
    logits: np.ndarray, request: OutputRequest, earlier: Sequence[int], rules: Rules, end_tokens: Collection[int]
) -> np.ndarray:
    """Return the logits after the bias, the penalties and the masks, when the output so far is `earlier`."""
    sampling, scores, counts = request.sampling, logits.copy(), Counter(earlier)
    for step in rules.order:
        if step == "bias":
            for name, bias in sampling.logit_bias.items():
                scores[int(name)] += bias
        elif step == "counts":
            for token, count in counts.items():
                scores[token] -= sampling.frequency_penalty * count + sampling.presence_penalty
        else:
            seen = [*{*earlier, *(request.ids if rules.penalises_prompt else ())}]
            scores[seen] *= np.where(scores[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    banned = [word[-1] for word in request.bad_word_ids if list(earlier[len(earlier) - len(word) + 1 :]) == word[:-1]]
    if len(earlier) < sampling.min_tokens:
        banned += [*end_tokens, *sampling.stop_token_ids]
    scores[[token for token in banned if token < len(scores)]] = -np.inf
    if sampling.allowed_token_ids:
        scores[np.setdiff1d(np.arange(len(scores)), sampling.allowed_token_ids)] = -np.inf
    return scores


def distribution(scores: np.ndarray, sampling: Sampling, rules: Rules) -> Distribution:
    """Apply the temperature and the filters to the result of `penalised`."""
    if sampling.temperature == 0:
        best = scores >= scores.max() - slack(scores)
        return Distribution(scores, best if best.sum() == 1 else np.zeros_like(best), best)
    scores = scores / sampling.temperature
    close, must, may = slack(scores), np.isfinite(scores), np.isfinite(scores)
    if sampling.min_p > 0:
        lowest = scores.max() + np.log(sampling.min_p)
        must, may = must & (scores > lowest + close), may & (scores >= lowest - close)
    if 0 < sampling.top_k < len(scores):
        last, following = -np.partition(-scores, (sampling.top_k - 1, sampling.top_k))[sampling.top_k - 1 :][:2]
        must, may = must & (scores > following + close), may & (scores >= last - close)
    if sampling.top_p < 1:
        # A token stays if the tokens that come before it, in order of probability, have less than top_p in all.
        weights = np.exp(scores - scores.max())
        least, most = (weights[must].sum(), weights[may].sum()) if rules.renormalises else (weights.sum(),) * 2
        ascending, tied = np.sort(weights[may]), weights * close + rules.top_p_resolution
        above = np.append(np.cumsum(ascending[::-1])[::-1], 0.0)
        surely_before = above[np.searchsorted(ascending, weights + tied, side="right")]
        maybe_before = above[np.searchsorted(ascending, weights - tied, side="left")] - weights
        must = must & (maybe_before < (sampling.top_p - _MASS_ROUNDING) * least)
        may = may & (surely_before <= (sampling.top_p + _MASS_ROUNDING) * most)
    return Distribution(scores, must, may)


def slack(scores: np.ndarray) -> float:
    """Return how close two of these logits must be for an engine to order them either way."""
    return _ROUNDING * max(1.0, abs(float(scores.max())))


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def wrong_choice(token: int, expected: Distribution, sampling: Sampling) -> str | None:
    """Return why a correct sampler cannot have chosen `token`, or None if it can."""
    if expected.may_keep[token]:
        return None
    scores, best = expected.scores, int(expected.scores.argmax())
    if scores[token] == -np.inf:
        return f"The sampler chose token {token}, which the request rules out at this step."
    chose = f"The sampler chose token {token}, which ranks {(scores > scores[token]).sum() + 1:,} of {len(scores):,}"
    if sampling.temperature == 0:
        return f"{chose}. Greedy sampling gives token {best}, whose logit is {scores[best] - scores[token]:.3g} higher."
    return f"{chose}. The request's filters keep only the first {expected.may_keep.sum():,}."


def wrong_draw(drawn: np.ndarray, expected: Distribution) -> str | None:
    """Return how the logits of the engine's final draw differ from the expected distribution, or None."""
    kept = drawn > -np.inf
    if np.isnan(drawn).any() or not kept.any():
        return "The sampler draws from logits that are NaN or all masked."
    if (extra := kept & ~expected.may_keep).any() or (expected.must_keep & ~kept).any():
        token = int(np.flatnonzero(extra if extra.any() else expected.must_keep & ~kept)[0])
        wanted = (expected.may_keep if extra.any() else expected.must_keep).sum()
        return (
            f"The sampler draws from {kept.sum():,} tokens, and the request's parameters leave {wanted:,}: "
            f"token {token} should {'not ' * int(extra.any())}be among them."
        )
    got, wanted = log_softmax(drawn[kept]), log_softmax(expected.scores[kept])
    errors = np.abs(got - wanted) - 10 * _ROUNDING * (1 + np.abs(expected.scores[kept]) + abs(expected.scores.max()))
    if not errors.max() <= 0:
        worst = int(errors.argmax())
        return (
            f"The sampler draws token {np.flatnonzero(kept)[worst]} with a log-probability of {got[worst]:.5g}, "
            f"and the request's parameters give {wanted[worst]:.5g}."
        )
    return None
