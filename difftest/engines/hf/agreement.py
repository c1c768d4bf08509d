"""The engine against the reference running alone, with nothing put in: what a user of the two would see."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.engines.hf.captured import Rows
from difftest.engines.hf.loading import Reference
from difftest.engines.hf.routing import watching_routers
from difftest.engines.observe.calls import returned_values
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Agreement, Closeness

_KEPT_BYTES = 512 << 20
"""So much of these passes is kept for the case's other engines."""


@dataclass(frozen=True)
class Alone:
    logits: torch.Tensor
    blocks: dict[str, torch.Tensor]
    experts: dict[str, torch.Tensor]
    """Point -> [tokens, experts], true where the token goes."""

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (self.logits, *self.blocks.values()))


def run_alone(
    reference: Reference, plan: Plan, planned: PlannedInput, length: int, dtype: str, encoded: dict[str, Any]
) -> Alone:
    ids = planned.all_ids[:length]
    key = (dtype, tuple(ids), tuple(planned.images), len(plan.points))
    if key in reference.passes:
        return reference.passes[key]
    model, blocks = reference.model(dtype), {}

    def keep(name: str, module: Any, args: Any, output: Any) -> None:
        blocks[name] = returned_values(output)[0].reshape(length, -1).to("cpu", copy=True)

    with ExitStack() as hooks, torch.no_grad(), watching_routers(model, plan.points, length) as routers:
        for point in plan.points:
            if point.kind == "block" and not point.tower and dtype == "float32":
                hooks.enter_context(model.get_submodule(point.name).register_forward_hook(partial(keep, point.name)))
        logits = model(**encoding.model_inputs(ids, encoded, model))["logits"][0].cpu()
    alone = Alone(logits, blocks, {name: c.chosen for name, router in routers.items() if (c := router.choice(None))})
    if alone.size + sum(kept.size for kept in reference.passes.values()) <= _KEPT_BYTES:
        reference.passes[key] = alone
    return alone


def measure(planned: PlannedInput, engine: Rows, exact: Alone, rounded: Alone) -> Agreement:
    """`engine`: its logits. `exact`, `rounded`: the reference in float32, and in the engine's dtype."""
    ids, width = planned.all_ids, engine.values.shape[1]
    following = torch.tensor([*ids[1:], ids[-1]])[engine.positions].clamp(max=width - 1)[:, None]
    ours = exact.logits[engine.positions, :width].double().log_softmax(1)

    def closeness(logits: torch.Tensor) -> Closeness:
        theirs = logits.double().log_softmax(1)
        top = [side.topk(min(5, width)).indices for side in (theirs, ours)]
        return Closeness(
            log_probability=theirs.gather(1, following)[:, 0].tolist(),
            kl=torch.nn.functional.kl_div(theirs, ours, reduction="none", log_target=True).sum(1).tolist(),
            same_top=(top[0][:, 0] == top[1][:, 0]).tolist(),
            in_top_five=((top[0][:, :1] == top[1]).any(1) & (top[1][:, :1] == top[0]).any(1)).tolist(),
        )

    return Agreement(
        input=planned.name,
        positions=engine.positions.tolist(),
        log_probability=ours.gather(1, following)[:, 0].tolist(),
        engine=closeness(engine.values),
        rounding=closeness(rounded.logits[engine.positions, :width]),
    )


def count_flips(agreement: Agreement, point: str, chosen: Rows, exact: Alone, rounded: Alone) -> None:
    """`chosen`: the engine's [tokens, experts], true where the token goes."""
    if point in exact.experts and point in rounded.experts:
        ours = exact.experts[point][chosen.positions]
        agreement.choices += len(ours)
        agreement.engine.flips += int((chosen.values != ours).any(1).sum())
        agreement.rounding.flips += int((rounded.experts[point][chosen.positions] != ours).any(1).sum())
