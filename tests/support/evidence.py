"""Build the evidence of a small run by hand, and judge it."""

from difftest.case import Expectation
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.judge import Evidence, conclude
from difftest.trace.capture import Aligned, Ready
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series

TOKENS = 40
KEYS = ("h.0.attn|key", "h.0.attn|out", "h.0|out", "h.1.attn|key", "h.1.attn|out", "h.1|out", "lm_head|logits")


def evidence_of(wrong=None, *, efforts=("quick",), **fields):
    """Return two layers, run on one input for each effort, which is named after it.

    `wrong` maps ``INPUT|point|side`` to the errors of its first rows.
    """
    points = []
    for layer in (0, 1):
        points.append(Point(name=f"h.{layer}", kind="block", layer=layer))
        points.append(Point(name=f"h.{layer}.attn", kind="part", block=f"h.{layer}", layer=layer))
    inputs = [
        PlannedInput(name=effort, ids=[*range(TOKENS - 2)], decode_ids=[1, 1], effort=effort, round=index)
        for index, effort in enumerate(efforts)
    ]
    plan = Plan(dtype="float32", inputs=inputs, effort=efforts[-1], reference="transformers", layers=2, points=points)
    rows = {"positions": [*range(TOKENS)], "steps": [0] * TOKENS, "noise": [0.0] * TOKENS, "dtype": "float32"}
    series = []
    for name in efforts:
        for order, key in enumerate(KEYS):
            point, side = key.split("|")
            error = ([*(wrong or {}).get(f"{name}|{key}", ())] + [0.0] * TOKENS)[:TOKENS]
            layer = None if side == "logits" else int(point[2])
            series.append(Series(input=name, point=point, side=side, order=order, layer=layer, error=error, **rows))
    usual = {
        "config": {"hidden_size": 64},
        "aligned": [Aligned(modules={point.name: point.name for point in points})],
        "ready": [Ready(rank=0, device="cpu")],
        "replay": Replay(series=series, fed={planned.name: planned.all_ids for planned in inputs}),
    }
    return Evidence(plan=plan, **usual | fields)


def judged(evidence, *expect):
    result = EngineResult(name="vllm", engine="vllm", verdict=Verdict.ERROR)
    conclude(evidence, result, [Expectation(engine="vllm", **entry) for entry in expect])
    return result


def as_case(result, model="a/b"):
    return CaseResult(id="q-float32", name="q", model=model, dtype="float32", engines=[result])
