"""With experts split over ranks, one rank's share of a partial sum can look like the full value."""

import pytest
import torch

from difftest.reference.conventions import best, candidates

FULL = torch.arange(1.0, 13).view(3, 4)
LAST_ROW = FULL * torch.tensor([[0.0], [0.0], [0.5]])


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        ([FULL, 0 * FULL], "partial out"),
        ([FULL - LAST_ROW, LAST_ROW], "partial out"),
        ([FULL - LAST_ROW, LAST_ROW + 0.5 * FULL], "partial out"),
        ([FULL, 1.5 * FULL], "out"),
        ([1.5 * FULL, 1.501 * FULL], "out"),
    ],
    ids=["all on one rank", "most on one rank", "a wrong share", "a wrong copy", "two wrong copies"],
)
def test_shares_are_summed_and_copies_are_not(ranks, name):
    assert best([*candidates({"out": ranks})], FULL, split_experts=True).name == name
