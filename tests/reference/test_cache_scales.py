"""A rank's K/V scales against the checkpoint's."""

import pytest

from difftest.reference.quantised import _differing

STORED = [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("scales", "stored", "wrong"),
    [
        (STORED, STORED, []),
        ([0.3, 0.4], STORED, []),  # the second rank's heads
        ([0.2, 0.2], [0.2], []),
        ([0.1, 0.3, 0.2, 0.4], STORED, [(0.3, 0.2), (0.2, 0.3)]),
        ([0.5], STORED, [(0.5, 0.4)]),
    ],
)
def test_the_scales_must_be_a_run_of_the_checkpoints_heads_in_order(scales, stored, wrong):
    assert _differing(scales, stored) == wrong
