"""The judge's rules for a live update, on made-up records."""

import pytest

from difftest.judge import Evidence, reload
from difftest.trace.capture import Arrival, Loaded
from difftest.trace.plan import Plan
from difftest.trace.reload import Difference, Reload, Update


def evidence(updated, damage=None, **fields):
    arrivals = {name: Arrival(numel=1, dtype="float32", parameters=["qk"], changed=damage) for name in ("q", "k")}
    record = Reload(**{"second": "b", "tensors": 2, "changed": 1, "cached": True, "updated": updated} | fields)
    plan = Plan(dtype="float32", inputs=[], reference="transformers", parameters={"q": ["q"], "k": ["k"]})
    return Evidence(plan=plan, loaded=[Loaded(rank=0, model_class="M", arrivals=arrivals)], reload=record)


def update(name=None, logit_error=0.0, **fields):
    usual = {"rank": 0, "name": name, "parameter": name == "qk", "stale": False}
    return Update(compared=2, logit_error=logit_error, differences=[Difference(**usual | fields)] if name else [])


def certain(given):
    return [(fault.code, fault.location) for fault in reload.faults(given) if fault.certain]


def test_a_stale_weight_is_placed_at_the_part_that_should_have_changed():
    assert certain(evidence(update("qk", stale=True, skipped=["q", "k"]), equal=["q"])) == [("skipped-update", "k")]


@pytest.mark.parametrize(("logit_error", "found"), [(1e-7, [("stale-tensor", None)]), (0.0, [])])
def test_a_stale_buffer_is_scratch_space_unless_the_logits_move(logit_error, found):
    assert certain(evidence(update("buffer", logit_error, stale=True))) == found


def test_a_weight_that_a_cold_start_damages_is_not_blamed_on_the_update():
    assert certain(evidence(update("qk", 0.1))) == [("wrong-update", None)]
    assert certain(evidence(update("qk", 0.1), damage="its norm is 1.02 times what was loaded")) == []


@pytest.mark.parametrize(
    ("woken", "found"),
    [(update("qk"), 0), (update("qk", skipped=["q"]), 1), (update(logit_error=0.1), 1), (update(logit_error=1e-7), 0)],
)
def test_what_a_sleep_loses_counts_if_it_was_not_loaded_or_moves_the_logits(woken, found):
    findings = reload.judge_weights(evidence(update(), woken=woken)).findings
    assert [finding.code for finding in findings] == ["lost-in-sleep"] * found


def test_what_could_not_show_a_fault_is_a_gap():
    given = evidence(update(), equal=["q"], cached=False)

    assert "1 of 2 tensors, such as q, are equal in both" in reload.judge_weights(given).gaps[0].reason
    assert "A stale prefix cache could not show" in reload.judge_prefix_cache(given).gaps[0].reason


def test_an_update_that_was_not_compared_or_changes_nothing_is_no_match():
    assert reload.required(evidence(update()), 0) is None
    assert "could not be compared" in reload.required(evidence(None), 0)
    assert "an update that does nothing would pass" in reload.required(evidence(update(), changed=0), 0)
