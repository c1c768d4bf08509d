"""Which differing values only mean something else in the engine, given a second replay without them."""

import pytest

from difftest.judge import Evidence, alignment
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series

POINTS = [
    Point(name="vit.positions", kind="part", tower=True),
    Point(name="vit.0", kind="block", layer=0, tower=True),
    Point(name="h.0", kind="block", layer=0),
]
KEYS = [f"{point.name}|{side}" for point in POINTS for side in ("in", "out")] + ["lm_head|logits"]


def replay(wrong):
    rows = {"input": "image", "positions": [0, 1], "steps": [0, 0], "noise": [0.0] * 2, "dtype": "float32"}
    return Replay(
        series=[
            Series(point=point, side=side, order=order, layer=None, error=[wrong.get(key, 0.0)] * 2, **rows)
            for order, key in enumerate(KEYS)
            for point, side in [key.split("|")]
        ]
    )


def excused(first, second):
    plan = Plan(dtype="float32", inputs=[PlannedInput(name="image", ids=[1, 2])], points=POINTS)
    evidence = Evidence(plan=plan, replay=replay(first))
    found = alignment.confirmed(evidence, replay(second))
    assert found <= alignment.suspects(evidence)
    return found


def gross(*keys):
    return dict.fromkeys(keys, 1.0)


@pytest.mark.parametrize(
    ("first", "other_meaning", "proof"),
    [
        # The engine calls the module on zeros, and adds its output itself.
        (gross("vit.positions|in", "vit.0|in"), gross("vit.positions|in", "vit.positions|out"), "vit.0|in"),
        # The last block leaves a sum to the code before the head.
        (gross("h.0|out", "lm_head|logits"), gross("h.0|out"), "lm_head|logits"),
    ],
)
def test_values_are_excused_only_if_what_follows_agrees_without_them(first, other_meaning, proof):
    assert excused(first, other_meaning) == other_meaning.keys()
    assert excused(first, other_meaning | {proof: 0.01}) == set()
