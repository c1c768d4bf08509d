"""Which rows tell something about the gain, and the floor under a short input's noise."""

import numpy as np
import pytest
import torch

from difftest.reference import gains
from difftest.trace.replay import Series


def test_the_first_row_and_repeated_rows_have_no_gain():
    reference = torch.tensor([[1.0, 0], [0, 2], [0.01, 2], [3, 4]])
    engine, rounded = gains.gains(1.1 * reference, reference, 0.98 * reference, 0.05)
    np.testing.assert_allclose(engine, [np.nan, 0.1, np.nan, 0.1], atol=1e-6)
    np.testing.assert_allclose(rounded, [np.nan, -0.02, np.nan, -0.02], atol=1e-6)


def test_a_quantised_tensors_noise_is_not_low_by_chance():
    def series(point, noise, gain):
        rows = {"positions": [], "steps": [], "error": [], "noise": noise, "gain": gain}
        return Series(input="a", point=point, side="out", order=0, dtype="bfloat16", **rows)

    measured = [series("mlp", [0.04] * 9, [0.0] * 9), series("mlp", [0.001], [])]
    measured += [series("norm", [0.004] * 9, []), series("norm", [0.001], [])]
    gains.raise_low_noise(measured)
    assert [one.noise[0] for one in measured] == pytest.approx([0.04, 0.03, 0.004, 0.001])
