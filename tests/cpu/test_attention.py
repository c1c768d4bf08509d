import math

import pytest
import torch

from difftest.cpu.kernels import attention
from difftest.cpu.kernels.attention import Mask, Scoring, attend

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
SINKS = torch.tensor([0.0, 1.0, -1.0, 2.0])


def sequence(queries=9, keys=12):
    seed = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=seed) for shape in ((queries, 4, 8), (keys, 2, 8), (keys, 2, 6))]


def naive_attention(query, key, value, sees, score=lambda product, head, distance: product, sinks=None):
    output = torch.zeros(len(query), 4, 6)
    for row, position in enumerate(range(len(key) - len(query), len(key))):
        for head in range(4):
            seen = [k for k in range(len(key)) if sees(position, k)]
            odds = [math.exp(score(float(query[row, head] @ key[k, head // 2]) / 3, head, position - k)) for k in seen]
            total = sum(odds) + (0 if sinks is None else math.exp(sinks[head]))
            output[row, head] = sum(odd / total * value[k, head // 2] for odd, k in zip(odds, seen, strict=True))
    return output


@pytest.mark.parametrize("scores_at_once", [1, 100, 10_000])
@pytest.mark.parametrize(
    ("mask", "sees"),
    [
        (Mask(), lambda q, k: k <= q),
        (Mask(reach=3), lambda q, k: q - 3 <= k <= q),
        (Mask(reach=0), lambda q, k: k == q),
        (Mask(causal=False), lambda q, k: True),
        (Mask(causal=False, reach=2), lambda q, k: q - 2 <= k <= q + 2),
        (Mask(chunk=5), lambda q, k: q - q % 5 <= k <= q),
        (Mask(reach=1, spans=[(4, 8)]), lambda q, k: q - 1 <= k <= q or (4 <= q <= 8 and 4 <= k <= 8)),
        (Mask(reach=1, spans=[(4, 8)], spans_keep_reach=True), lambda q, k: q - 1 <= k <= (8 if 4 <= q <= 8 else q)),
    ],
)
def test_a_query_sees_the_keys_that_its_mask_allows(mask, sees, scores_at_once, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", scores_at_once)
    torch.testing.assert_close(attend(*sequence(), Scoring(1 / 3), mask), naive_attention(*sequence(), sees))


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"soft_cap": 0.5}, lambda product, head, distance: 0.5 * math.tanh(product / 0.5)),
        ({"alibi_slopes": SLOPES}, lambda product, head, distance: product - SLOPES[head] * distance),
        (
            {"alibi_slopes": SLOPES, "alibi_sqrt": True},
            lambda product, head, distance: product - SLOPES[head] * distance**0.5,
        ),
        ({"sinks": SINKS}, lambda product, head, distance: product),
    ],
)
def test_scoring_options_are_honoured(options, score):
    expected = naive_attention(*sequence(), lambda q, k: k <= q, score, options.get("sinks"))
    torch.testing.assert_close(attend(*sequence(), Scoring(1 / 3, **options), Mask()), expected)


def test_a_nan_corrupts_only_the_queries_and_heads_that_attend_to_it():
    query, key, value = sequence(queries=12)
    value[5, 0] = torch.nan
    corrupted = attend(query, key, value, Scoring(1.0), Mask(reach=2)).isnan().any(-1)
    assert corrupted.nonzero().tolist() == [[position, head] for position in (5, 6, 7) for head in (0, 1)]


def test_the_inputs_are_left_alone():
    tensors = sequence()
    attend(*tensors, Scoring(0.5, soft_cap=1.0), Mask())
    assert all(map(torch.equal, tensors, sequence()))
