"""The stress workload follows the engine's limits, and the replay follows preempted and cached requests."""

from types import SimpleNamespace

import pytest

from difftest.reference.captured import CapturedInput
from difftest.reference.step_files import StepFiles
from difftest.reference.stress import with_stress
from difftest.trace.capture import Span
from difftest.trace.paths import OPTIONAL
from difftest.trace.plan import EngineLimits, Plan, PlannedInput, Stress
from difftest.trace.replay import recomputed_from


def widened(effort="standard", shortest=0, **limits):
    inputs = [
        PlannedInput(name="first", ids=[5] * 7, decode_ids=[]),
        PlannedInput(name="longest", ids=[5] * 88, decode_ids=[6], round=1),
    ]
    stress = Stress(longest=520, shortest=shortest, step=320, batch=40, paths=[*OPTIONAL], tokens=[*range(10, 60)])
    limits = {"page": 16, "step": 320, "batch": 40, "prefix_cache": True} | limits
    return with_stress(Plan(dtype="float32", inputs=inputs, effort=effort, stress=stress), EngineLimits(**limits))


@pytest.mark.parametrize("page", [1, 16, 64, 256])
@pytest.mark.parametrize("step", [100, 320, 2048])
def test_the_requests_follow_the_page_and_the_step(page, step):
    plan = widened(page=page, step=step)
    wide = [p for p in plan.inputs if p.group == "wide-batch"]
    assert len(wide) == 40
    assert any(position % page == 0 for p in wide for position in range(len(p.ids), len(p.all_ids)))
    own = plan.inputs[1]
    assert sum(len(p.ids) for p in plan.inputs if p.round == own.round and p.turn < own.turn) % step == step - 64
    assert len({p.name for p in plan.inputs}) == len(plan.inputs)
    assert max(len(p.all_ids) for p in plan.inputs) == 520


@pytest.mark.parametrize("effort", ["standard", "deep"])
def test_no_request_crosses_a_rotary_switch(effort):
    assert min(len(p.ids) for p in widened(effort, shortest=40).inputs if p.group) > 40


def test_a_small_cache_shortens_the_workload_or_leaves_a_gap():
    assert max(len(p.all_ids) for p in widened(pool=300).inputs) == 268
    plan = widened(pool=128)
    assert len(plan.inputs) == 2
    assert "holds only 128 tokens" in plan.gaps[0].reason


def captured(name, inputs, *spans):
    by_name = {planned.name: planned for planned in inputs}
    steps = {
        number: StepFiles([Span(input=input_name, row=0, start=start, ids=by_name[input_name].all_ids[start:end])])
        for number, (input_name, start, end) in enumerate(spans)
    }
    return CapturedInput(SimpleNamespace(ranks={0: steps}, keys=set()), by_name[name], inputs)


def test_a_hit_is_right_only_if_an_earlier_request_had_the_same_tokens():
    inputs = [PlannedInput(name="a", ids=[1, 2, 3, 4]), PlannedInput(name="b", ids=[1, 2, 9, 4])]
    assert not captured("b", inputs, ("a", 0, 4), ("b", 2, 4)).wrong_hit
    assert captured("b", inputs, ("a", 0, 4), ("b", 3, 4)).wrong_hit
    assert captured("b", inputs, ("b", 2, 4), ("a", 0, 4)).wrong_hit


def test_a_hit_may_not_reach_into_another_image():
    inputs = [PlannedInput(name=name, ids=[1, 7, 7, 4], images=[name], image_span=[1, 2]) for name in "ab"]
    assert not captured("b", inputs, ("a", 0, 4), ("b", 1, 4)).wrong_hit
    assert captured("b", inputs, ("a", 0, 4), ("b", 2, 4)).wrong_hit


def test_a_preempted_request_is_fed_each_position_once():
    inputs = [PlannedInput(name="a", ids=[1, 2], decode_ids=[3, 4])]
    found = captured("a", inputs, ("a", 0, 2), ("a", 2, 3), ("a", 0, 4))
    assert (found.fed, recomputed_from(found.steps)) == ([1, 2, 3, 4], 2)
