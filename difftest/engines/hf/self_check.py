"""With no reference: hold an engine's decode steps against its own prefill of the same tokens."""

from __future__ import annotations

import torch

from difftest.engines.hf.captured import CapturedInput, CapturedSteps, Rows
from difftest.engines.hf.readings import relative_error
from difftest.engines.hf.replay import usable_length
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan
from difftest.trace.replay import Replay, Series, Side


def measure(plan: Plan, capture: Capture) -> Replay:
    steps = CapturedSteps(capture)
    replay = Replay(gaps=list(steps.gaps))
    captured = {planned.name: CapturedInput(steps, planned, plan.inputs) for planned in plan.inputs}
    lengths = {p.name: usable_length(p, captured[p.name], replay) for p in plan.inputs if not p.images}
    blocks = next((aligned.modules for aligned in capture.aligned()), {})
    targets: list[tuple[str, Side, int | None]] = [(block, "out", layer) for layer, block in enumerate(blocks)]
    prompts = {planned.name: len(planned.ids) for planned in plan.inputs}
    for twin in plan.inputs:
        if (name := twin.prefill_of) is None:
            continue
        wanted = torch.arange(prompts[name], max(prompts[name], min(lengths[name], lengths[twin.name])))
        for order, (point, side, layer) in enumerate([*targets, (plan.head, "logits", None)]):
            decode, prefill = (_output(captured[key], point, side) for key in (name, twin.name))
            if decode is None or prefill is None:
                continue
            decode = decode.where(
                torch.isin(decode.positions, wanted) & torch.isin(decode.positions, prefill.positions)
            )
            prefill = prefill.where(torch.isin(prefill.positions, decode.positions))
            if len(decode.values) and decode.values.shape == prefill.values.shape:
                series = Series(
                    input=name,
                    point=point,
                    side=side,
                    order=order,
                    layer=layer,
                    dtype=plan.dtype,
                    positions=decode.positions.tolist(),
                    steps=decode.steps.tolist(),
                    error=relative_error(decode.values, prefill.values).tolist(),
                    noise=[0.0] * len(decode.values),
                )
                replay.series.append(series)
    return replay


def _output(captured: CapturedInput, point: str, side: Side) -> Rows | None:
    """Whatever a block's convention is, it is the same in both phases."""
    keys = ["logits|all"] if side == "logits" else [f"{point}|out.stream|0", f"{point}|out|0"]
    return next((rows for key in keys for rows in captured.rows(key)), None)
