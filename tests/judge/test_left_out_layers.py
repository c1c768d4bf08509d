"""How the judge treats a layer whose parts were left out of the capture, on synthetic evidence."""

import dataclasses

import pytest

from difftest.case import Expectation
from difftest.findings import EngineResult, Verdict
from difftest.judge import Evidence, conclude
from difftest.trace.capture import Aligned, CacheShape, Ready
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series
from difftest.trace.settings import Setting, Settings

TOKENS = 12
SIDES = ("attn|out", "experts|in", "experts|out", "|out")


def judged(wrong=(), *, error=0.02, blind=(), caches=(), scale=1.0, expect=None):
    """Judge two layers, of which the second keeps only its experts.

    `wrong` lists each ``point|side`` that differs after position 0.
    """
    points, settings = [], (Settings(), Settings())
    for layer in (0, 1):
        points.append(Point(name=f"h.{layer}", kind="block", layer=layer))
        points += [
            Point(name=f"h.{layer}.{p}", kind="part", block=f"h.{layer}", layer=layer) for p in ("attn", "experts")
        ]
        for side, value in zip(settings, (1.0, scale), strict=True):
            side.put(f"h.{layer}.attn", Setting.SCALE, value)
    plan = Plan(
        dtype="float32",
        inputs=[PlannedInput(name="a", ids=[1] * (TOKENS - 2), decode_ids=[1, 1])],
        reference="transformers",
        layers=2,
        points=points,
        cache_points={str(layer): {"key": f"h.{layer}.attn"} for layer in (0, 1)},
        settings=dataclasses.asdict(settings[0]),
        left_out=["h.1.attn"],
    )
    keys = [f"h.{layer}.{side}".replace(".|", "|") for layer in (0, 1) for side in SIDES] + ["lm_head|logits"]
    keys.remove("h.1.attn|out")
    rows = {"positions": [*range(TOKENS)], "steps": [0] * TOKENS, "noise": [0.0] * TOKENS, "dtype": "float32"}
    series = [
        Series(
            input="a",
            point=point,
            side=side,
            order=order,
            error=[0.0] + [error * (key in wrong)] * (TOKENS - 1),
            **rows,
        )
        for order, key in enumerate(keys)
        for point, side in [key.split("|")]
    ]
    aligned = Aligned(
        modules={point.name: point.name for point in points},
        blind=dict.fromkeys(blind, "Its cache is quantised."),
        settings=dataclasses.asdict(settings[1]),
    )
    ready = Ready(rank=0, device="cpu", caches=[*caches])
    evidence = Evidence(plan=plan, config={}, aligned=[aligned], ready=[ready], replay=Replay(series=series))
    result = EngineResult(name="vllm", engine="vllm", verdict=Verdict.ERROR)
    conclude(evidence, result, [Expectation(engine="vllm", location=expect)] if expect else [])
    return result


def causes(result):
    return [(f.code, f.location) for f in result.findings if f.severity == "error" and not f.consequence]


def test_rounding_that_is_not_modelled_is_excused_as_far_as_it_reaches():
    reached, blind = ["h.1.experts|in", "h.1|out"], ["h.1.attn"]
    result = judged(reached, blind=blind)
    assert result.verdict == "match"
    assert {gap.location for gap in result.gaps if "error of h.1.attn" in gap.reason} == {"h.1", "h.1.experts"}
    assert judged(reached).verdict == judged(reached, blind=blind, error=2.0).verdict == "diverged"
    assert causes(judged(["h.1.experts|out"], blind=blind)) == [("output", "h.1.experts")]
    assert causes(judged(["h.0|out"], blind=["h.0.attn", *blind])) == [("block-output", "h.0")]


def test_a_setting_explains_errors_that_reach_the_captured_parts():
    result = judged(["h.0.attn|out", "h.1.experts|in", "h.1|out"], scale=2.0)
    assert causes(result) == [("attention-scale", "h.0.attn"), ("attention-scale", "h.1.attn")]
    assert ("between-modules", "h.0") in causes(judged(["h.0.attn|out", "h.0.experts|in"], scale=2.0))


@pytest.mark.parametrize(
    ("sizes", "wrong", "verdict"),
    [((80, 80), [], "match"), ((64, 80), [], "diverged"), ((80, 80), ["h.1|out"], "diverged")],
)
def test_a_padded_cache_is_excused_by_the_same_shape_in_a_captured_layer(sizes, wrong, verdict):
    caches = [CacheShape(layer=n, kind="key", expected=[2, 64], allocated=[2, size]) for n, size in enumerate(sizes)]
    result = judged(wrong, caches=caches)
    assert result.verdict == verdict
    assert (("cache-shape", "h.1.attn") in causes(result)) == (verdict == "diverged")


@pytest.mark.parametrize(
    ("expect", "wrong", "verdict"),
    [
        ("h.*.attn", ["h.0.attn|out", "h.1.experts|in", "h.1|out"], "expected"),
        ("h.1.attn", ["h.1|out"], "expected"),
        ("h.1.attn", [], "match"),
        ("h.*.attn", [], "diverged"),
        ("h.0.attn", ["h.0.attn|out", "h.1|out"], "diverged"),
        ("h.*.attn", ["h.0.attn|out", "h.0|out"], "diverged"),
        ("h.*.attn", ["h.0.attn|out", "h.1.experts|out"], "diverged"),
    ],
)
def test_expect_for_a_left_out_part_covers_its_block(expect, wrong, verdict):
    assert judged(wrong, expect=expect).verdict == verdict
