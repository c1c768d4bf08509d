"""The descriptions of error patterns, and the conversion of an activation to one row per token."""

import pytest
import torch

from difftest.observe.submodules.rows import exchange
from difftest.reference.submodules.patterns import describe

REFERENCE = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(40, 64, generator=torch.Generator().manual_seed(1))


def with_block(rows, columns, value):
    corrupted = REFERENCE.clone()
    corrupted[rows, columns] = value
    return corrupted


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        (REFERENCE * 0.5, "constant factor: 0.5 times"),
        (REFERENCE + 2, "constant offset of 2"),
        (REFERENCE + NOISE[0], "as a bias is"),
        (REFERENCE.roll(1, 1), "permutation"),
        (with_block(slice(8, None), slice(16, 32), 0), "positions 8-39; head 1 of 4. The values there are zeros"),
        (with_block(3, slice(None), torch.nan), "position 3. The values there are NaN"),
        (REFERENCE + NOISE * torch.arange(40)[:, None] / 100, "grows with position"),
    ],
)
def test_an_error_pattern_is_described(engine, words):
    assert words in " ".join(describe(engine, REFERENCE, torch.arange(40), 1e-5, 16))


def test_a_random_error_has_no_pattern():
    assert describe(REFERENCE + 0.3 * NOISE, REFERENCE, torch.arange(40), 1e-5, 16) == ["Affected: positions 0-39."]
    assert describe(NOISE, REFERENCE, torch.arange(40), 1e-5, 16) == ["Affected: positions 0-39."]


@pytest.mark.parametrize("tokens", [1, 4, 5])
def test_every_layout_reads_as_the_same_rows_and_is_overwritten_in_place(tokens):
    rows = REFERENCE[:tokens]
    layouts = [
        lambda t: t,
        lambda t: t.view(1, tokens, 4, 16),
        lambda t: t.view(1, tokens, 4, 16).transpose(1, 2),
        lambda t: t.view(tokens * 4, 16),
    ]
    for layout in layouts:
        held = rows.clone()
        exchange(layout(held), tokens, lambda seen: seen + rows)
        assert torch.equal(held, 2 * rows)
