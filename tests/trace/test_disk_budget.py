"""What a plan drops to fit a disk budget, in which order, and the gaps that report it."""

import random
import re
from dataclasses import replace

import pytest

from difftest.errors import CouldNotTest
from difftest.trace import budget
from difftest.trace.plan import Plan, PlannedInput, Point

LAYERS, PARTS = 9, ("norm", "attention", "mlp")
SIZES = budget.Sizes(width=1024, vocabulary=8000)


def plan_of(count):
    points = []
    for layer in range(LAYERS):
        block = f"layers.{layer}"
        points.append(Point(name=block, kind="block", layer=layer))
        points += [Point(name=f"{block}.{part}", kind="part", block=block, layer=layer) for part in PARTS]
    return Plan(
        dtype="bfloat16",
        reference="transformers",
        inputs=[PlannedInput(name=f"input {n}", ids=[1] * 300, decode_ids=[2] * 4) for n in range(count)],
        layers=LAYERS,
        points=points,
        cache_shapes={str(layer): {"key": [2, 64], "value": [2, 64]} for layer in range(LAYERS)},
        cache_points={str(layer): {"key": f"layers.{layer}.attention"} for layer in range(LAYERS)},
    )


def fitted(limit, count=12, sizes=SIZES):
    return budget.fit(plan_of, [planned.name for planned in plan_of(count).inputs], sizes, limit)


def open_layers(plan):
    return [layer for layer in range(LAYERS) if f"layers.{layer}.attention" not in plan.left_out]


def shrinking_plans(**keys):
    """Return ever smaller plans, each fitted to a budget just under the size of the previous one."""
    plans = [fitted(None, **keys)]
    while True:
        try:
            plans.append(fitted(int(plans[-1].disk_bytes * 0.999), **keys))
        except CouldNotTest:
            return plans


def test_within_the_budget_nothing_is_left_out():
    plan = fitted(10**12)
    assert replace(plan, disk_bytes=0) == plan_of(12)
    assert plan.disk_bytes > 12 * 304 * LAYERS * 1024 * 2 * (1 + len(PARTS))


def test_logits_are_dropped_first_then_many_inputs_then_layers_then_the_last_few_inputs():
    seen = list(dict.fromkeys((p.logit_rows, len(p.inputs), len(open_layers(p))) for p in shrinking_plans()))
    assert seen == [
        (128, 12, 9),
        *((8, count, 9) for count in (12, 11, 10, 9, 8)),
        *((8, 8, layers) for layers in range(8, 0, -1)),
        *((8, count, 1) for count in range(7, 0, -1)),
    ]


def test_the_layers_that_stay_are_spread_from_first_to_last():
    assert next(layers for plan in shrinking_plans() if len(layers := open_layers(plan)) == 3) == [0, 4, 8]


def test_one_layer_of_each_kind_stays_and_so_does_every_mixture():
    mixtures = {f"layers.{layer}.mlp" for layer in range(5, LAYERS)}
    sizes = replace(SIZES, mixtures=mixtures, layer_types=["full", "full", "window"] + ["full"] * 6)
    least = shrinking_plans(sizes=sizes)[-1]
    assert open_layers(least) == [0, 2, 5]
    assert not mixtures & set(least.left_out)


def test_any_budget_is_met_without_shortening_inputs_and_every_loss_is_reported():
    plans, rng = shrinking_plans(), random.Random(0)
    for limit in (rng.randrange(plans[-1].disk_bytes * 11 // 10, plans[0].disk_bytes) for _ in range(30)):
        plan = fitted(limit)
        assert plan.disk_bytes <= limit
        assert plan.inputs == plan_of(len(plan.inputs)).inputs
        said = " ".join(gap.reason for gap in plan.gaps)
        assert ("all but 8 positions were left out" in said) == (plan.logit_rows < 128)
        dropped = f'{12 - len(plan.inputs)} of the 12 inputs, from "input {len(plan.inputs)}" on'
        assert (dropped in said) == (len(plan.inputs) < 12)


def test_each_rank_counts():
    one, two, three = (fitted(None, sizes=replace(SIZES, ranks=ranks)).disk_bytes for ranks in (1, 2, 3))
    assert three - two == two - one > one / 2


def test_too_small_a_budget_reports_the_size_needed_and_the_fix():
    with pytest.raises(CouldNotTest, match=r'about 0\.0\d+ GB of disk, and disk_budget is 0\.001 GB.*"input 0"'):
        fitted(10**6)


def test_the_suggested_budget_is_enough():
    with pytest.raises(CouldNotTest) as refusal:
        fitted(10**6)
    named = round(float(re.search(r"about (\S+) GB", str(refusal.value))[1]) * 1e9)
    assert 0.98 * named < fitted(named).disk_bytes <= named


@pytest.mark.parametrize(("image", "said"), [(0, False), (2, True)])
def test_dropping_every_image_is_reported(image, said):
    def with_image(count):
        plan = plan_of(count)
        for planned in plan.inputs[image : image + 1]:
            planned.images = ["a.png"]
        return plan

    plan = budget.fit(with_image, ["a", "b", "c"], SIZES, shrinking_plans(count=3)[-1].disk_bytes)
    assert len(plan.inputs) == 1
    assert ("the vision tower did not run" in plan.gaps[-1].reason) == said


def test_inputs_that_run_together_spill_together():
    one, two, three = (budget.for_streaming(plan_of(count), SIZES) for count in (1, 2, 3))
    assert one == 4 * 304 * ((LAYERS + 3) * 1024 + LAYERS * 256)
    assert three - two == two - one > 2 * one
