"""The limits on the gaps between two lists of log-probabilities, on seeded noise."""

import numpy as np
import pytest

from difftest.trace.logprob_gaps import Gaps, Limits

ROLLOUTS, TOKENS, ROUNDING = 8, 100, 0.015


def share(seed, added):
    """Return the share of the limit for two runs that each round, if `added` is added to one in every rollout."""
    random, at = np.random.default_rng(seed), np.tile(np.arange(TOKENS), ROLLOUTS)
    ours, theirs, noise = random.normal(0, ROUNDING, (3, len(at)))
    signed = ours - theirs + added(random, at)
    gaps = Gaps(at, np.abs(signed), np.abs(noise), np.zeros(len(at), bool), np.sign(signed), at // 10)
    return Limits.of(gaps, "bfloat16").share(gaps)


def test_rounding_alone_stays_within_the_limit():
    assert max(share(seed, lambda random, at: 0) for seed in range(50)) < 0.7


@pytest.mark.parametrize(
    "added",
    [lambda random, at: 0.02, lambda random, at: (at > 90) * random.normal(0, 7 * ROUNDING, len(at))],
    ids=["a bias", "a stale end"],
)
def test_what_a_trimmed_mean_hides_is_beyond_the_limit(added):
    assert min(share(seed, added) for seed in range(10)) > 1
