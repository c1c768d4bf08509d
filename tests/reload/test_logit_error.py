"""The distance between two jobs' logits, which decides whether a changed tensor matters."""

from types import SimpleNamespace

import pytest
import torch

from difftest.reference import reload


def captured(row):
    return SimpleNamespace(rows=lambda key: [] if row is None else [SimpleNamespace(values=torch.tensor([row]))])


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [([[3.0], None], [[2.0], None], 0.5), ([None], [None], None), ([[2.0], None], [[2.0], [2.0]], None)],
)
def test_an_input_without_logits_in_both_jobs_does_not_hide_the_others(monkeypatch, ours, theirs, error):
    monkeypatch.setattr(reload, "_inputs", lambda rows: [*map(captured, rows)])

    assert reload.logit_error(ours, theirs) == error
