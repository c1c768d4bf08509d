"""A rank, replica or rank's experts that nothing reached is never a pass."""

import pytest

from difftest.judge import Evidence, parallel
from difftest.trace.capture import Aligned
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan
from difftest.trace.replay import Replay, Routing, Series

ROW = {"order": 0, "dtype": "float32", "positions": [0], "steps": [0], "error": [0.0], "noise": [0.0]}


def evidence(sizes, ran_on, without=None, reached=(0, 1), slots=()):
    outputs = [("layers.0", "out", 0), ("layers.1", "out", 1), ("lm_head", "logits", None)]
    series = [
        Series(input=name, point=point, side=side, layer=layer, **ROW)
        for name in ran_on
        for point, side, layer in outputs
        if (name, point) != without
    ]
    choices = {"positions": [0], "steps": [0], "margin": [1.0], "flipped": [False], "noise_flipped": [False]}
    routings = [Routing(input=name, point="mlp", experts=2, reached=[*reached], **choices) for name in ran_on]
    return Evidence(
        plan=Plan(dtype="float32", inputs=[]),
        parallel=sizes,
        aligned=[Aligned(experts={"mlp": own}) for own in slots],
        replay=Replay(series=series, routings=routings, ran_on=ran_on),
    )


BOTH, SPLIT, APART = {"a": [0, 1], "b": [2, 3]}, Parallel(tensor=2, expert=2), ([0, -1], [-1, 0])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (evidence(Parallel(pipeline=2, data=2), BOTH), None),
        (evidence(Parallel(data=2), {}), "No request reached replica 0"),
        (evidence(Parallel(data=3), {"a": [0], "b": [1]}), "No request reached replica 2"),
        (evidence(Parallel(2, 2), {"a": [0, 1, 2]}), "No request reached rank 1 of pipeline stage 1"),
        (evidence(Parallel(2, 1, 2), BOTH, without=("b", "layers.1")), "Nothing was compared for layer 1 on replica 1"),
        (
            evidence(Parallel(2, 1, 2), BOTH, without=("a", "lm_head")),
            "Nothing was compared for the logits on replica 0",
        ),
        (evidence(SPLIT, {"a": [0, 1]}, slots=APART), None),
        (evidence(SPLIT, {"a": [0, 1]}, slots=APART, reached=[0]), "No token reached an expert of rank 1"),
        (evidence(SPLIT, {"a": [0, 1]}, slots=([0, 1], [0, 1])), "The engine keeps every expert on every rank"),
    ],
)
def test_what_went_unjudged_is_named(given, reason):
    found = parallel.required(given, 1)
    assert (found and found[: len(reason or "")]) == reason
    assert bool(found) == bool(reason)
