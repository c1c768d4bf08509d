"""The rule that separates faults from rounding, on rows with known errors."""

import math

import pytest

from difftest.judge import routing, rule
from difftest.trace.replay import Routing, Series

EPS = rule.EPSILON["bfloat16"]


def series(error, noise=0.0, side="out", start=0):
    noise = noise if isinstance(noise, list) else [noise] * len(error)
    positions = list(range(start, start + len(error)))
    shape = {"input": "a", "point": "p", "order": 0, "dtype": "bfloat16", "steps": [0] * len(error)}
    return Series(side=side, positions=positions, error=error, noise=noise, **shape)


@pytest.mark.parametrize(
    ("error", "first"),
    [([2.9e-5] * 4, None), ([3.1e-5] * 4, 0), ([0.0] * 20 + [9e-5], None), ([0.0] * 20 + [1.1e-4], 20)],
)
def test_float32_has_one_limit_for_all_rows_and_one_for_each(error, first):
    assert rule.score(series(error), "float32").first == first


def test_a_message_quotes_the_limit_that_was_passed():
    assert rule.score(series([5e-5] * 4), "float32").size.endswith("5e-05, where float32 rounding averages below 3e-05")
    assert rule.score(series([5e-4] * 4), "float32").size.endswith("0.0005, where float32 rounding stays below 0.0001")


def test_float32_limits_grow_only_past_a_thousand_positions():
    assert rule.score(series([4e-5], start=999), "float32").first == 0
    assert rule.score(series([4e-5], start=2000), "float32").first is None


@pytest.mark.parametrize(("side", "floor"), [("out", 0.5), ("in", 0.25)])
def test_the_16_bit_limit_is_three_times_the_floor_or_the_noise(side, floor):
    assert rule.score(series([2.9 * floor * EPS] * 4, side=side), "bfloat16").first is None
    assert rule.score(series([3.1 * floor * EPS] * 4, side=side), "bfloat16").first == 0
    assert rule.score(series([5.9 * EPS] * 4, 2 * EPS, side), "bfloat16").first is None
    assert rule.score(series([6.1 * EPS] * 4, 2 * EPS, side), "bfloat16").first == 0


def test_one_token_is_not_diluted_by_a_long_prompt():
    assert rule.score(series([0.0] * 999 + [2.6 * EPS]), "bfloat16").first == 999


def test_a_noisy_clean_token_is_not_taken_for_the_start_of_a_later_fault():
    rows = series([0.0] * 30 + [4 * EPS] + [0.0] * 30 + [0.5] * 3, [0.0] * 30 + [4 * EPS] + [0.0] * 33)
    score = rule.score(rows, "bfloat16")
    assert (score.first, score.wrong) == (61, {61, 62, 63})


@pytest.mark.parametrize("dtype", rule.EPSILON)
def test_nan_diverges_whatever_the_noise(dtype):
    score = rule.score(series([0.0, math.nan, 0.0], 1.0), dtype)
    assert (score.first, score.finite) == (1, False)


def test_a_flip_in_the_noise_pass_does_not_widen_the_limit():
    rows = series([2 * EPS] * 10, [0.0] * 9 + [1.0])
    assert rule.score(rows, "bfloat16").first is None
    assert rule.score(rows, "bfloat16", quiet={9}).first == 0


@pytest.mark.parametrize(
    ("flipped", "excused", "clear"), [([True, True, False], {5}, [1]), ([False] * 3, set(), []), (None, {5, 7}, [])]
)
def test_only_a_near_tie_may_flip(flipped, excused, clear):
    rows = {
        "positions": [5, 6, 7],
        "steps": [0] * 3,
        "margin": [1.9 * EPS, 2.1 * EPS, 0.0],
        "noise_flipped": [False] * 3,
    }
    ties = routing.ties(Routing(input="a", point="p", experts=4, reached=[], flipped=flipped, **rows), "bfloat16")
    assert (ties.excused, ties.clear) == (excused, clear)
