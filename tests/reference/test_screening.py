"""Which requests of the stress workload are replayed."""

from types import SimpleNamespace

import pytest
import torch

from difftest.reference.screening import Errors, select
from difftest.trace.plan import PlannedInput


def replayed(own, stress):
    """Each argument maps a position to its error. Other rows have 0.01, and a long request is never a sample."""

    def errors(changed):
        rows = torch.full((200,), 0.01)
        rows[[*changed]] = torch.tensor([*changed.values()])
        return Errors({"block": rows}, {"block": torch.arange(200)}, None)

    inputs = [PlannedInput(name="own", ids=[1] * 200), PlannedInput(name="stress", ids=[2] * 200, group="long")]
    plan = SimpleNamespace(inputs=inputs, stress=SimpleNamespace(small_model=False))
    return select(plan, {"own": errors(own), "stress": errors(stress)}, set()) == ["stress"]


@pytest.mark.parametrize(
    ("own", "stress", "expected"),
    [
        ({}, {150: 0.029}, False),
        ({}, {150: 0.031}, True),
        ({}, {0: 0.031}, True),
        ({0: 0.06}, {0: 0.08}, False),
        ({0: 0.06}, {0: 0.1}, True),
        ({0: 0.06}, {1: 0.04}, True),
        ({3: 0.06}, {15: 0.08}, False),
        ({3: 0.06, 16: 0.06}, {16: 0.04}, True),
        ({0: 0.9}, {0: 0.04}, True),
        ({0: torch.inf}, {0: torch.inf}, True),
    ],
)
def test_a_request_is_replayed_if_a_row_stands_out_for_its_position(own, stress, expected):
    assert replayed(own, stress) is expected
