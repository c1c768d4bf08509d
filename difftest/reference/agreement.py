"""Measure end-to-end agreement: the engine's output against the reference's, with no values injected."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.observe.calls import returned_values
from difftest.reference.captured import Rows
from difftest.reference.disk import Spill
from difftest.reference.model import ReferenceModel, upcasting
from difftest.reference.quantised import QuantisedKernels
from difftest.reference.routing import watch_routers
from difftest.reference.tables import Lazy, by_row, narrowed, picked
from difftest.trace.budget import pass_cache_limit
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Agreement, Closeness

_MAX_CACHED_PASSES = 200
"""The most passes that are cached on disk for the case's other engines. Each holds a file open."""


@dataclass(frozen=True)
class StandalonePass:
    """The results of one forward pass of the reference without injection."""

    logits: Lazy
    """[tokens, vocabulary]"""
    blocks: dict[str, Lazy]
    """Block -> its output, [tokens, width]. Recorded only in float32, and not for the vision tower."""
    experts: dict[str, Lazy]
    """Point -> [tokens, experts], true for the experts that each token is routed to."""
    size: int
    """Bytes on disk, if every row of the logits is kept."""


def run_alone(
    reference: ReferenceModel,
    plan: Plan,
    planned: PlannedInput,
    length: int,
    dtype: str,
    encoded: dict[str, Any],
    logit_rows: torch.Tensor | None = None,
    folder: Path | None = None,
    quantised: QuantisedKernels | None = None,
) -> StandalonePass:
    """Run the reference without injection on an input's first `length` tokens, or return the cached pass.

    The results are spilled to a file in `folder`. If the pass cache is full and `logit_rows` is given, only those rows
    of the logits can be read. A pass that rounds as an engine's `quantised` kernels do is not cached.
    """
    ids = planned.all_ids[:length]
    key = (
        dtype,
        tuple(ids),
        tuple(planned.media),
        repr([v.used for v in planned.frames]),
        len(plan.points),
        planned.adapter,
    )
    if key in reference.passes and not quantised:
        return reference.passes[key]
    model, blocks, spill = reference.model(dtype), {}, Spill(folder)

    def keep(name: str, module: Any, args: Any, output: Any) -> None:
        blocks[name] = spill.keep(returned_values(output)[0].reshape(length, -1))

    with ExitStack() as hooks, torch.no_grad(), upcasting(model), watch_routers(model, plan.points, length) as routers:
        for point in plan.points:
            if point.kind == "block" and not point.tower and dtype == "float32":
                hooks.enter_context(model.get_submodule(point.name).register_forward_hook(partial(keep, point.name)))
        if quantised:
            hooks.enter_context(quantised.over(model))
        hooks.enter_context(reference.adapter(planned.adapter))
        logits = encoding.logits(model, ids, encoded)[0]
    experts = {name: spill.keep(c.chosen) for name, router in routers.items() if (c := router.choice(None))}
    size = spill.size + logits.nbytes
    room = pass_cache_limit(reference.request.disk_budget) - sum(kept.size for kept in reference.passes.values())
    if quantised or size > room or len(reference.passes) >= _MAX_CACHED_PASSES:
        rows = torch.arange(len(logits)) if logit_rows is None else logit_rows
        return StandalonePass(spill.keep_only(logits, rows), blocks, experts, size)
    reference.passes[key] = StandalonePass(spill.keep(logits), blocks, experts, size)
    return reference.passes[key]


def measure(planned: PlannedInput, engine: Rows, exact: StandalonePass, rounded: StandalonePass) -> Agreement:
    """Compare the engine's next-token distributions with the reference's.

    `engine` holds logits, [rows, vocabulary]. `exact` is the pass in float32, and `rounded` the one in the engine's
    dtype.
    """
    ids, width = planned.all_ids, engine.values.shape[1]
    following = torch.tensor([*ids[1:], ids[-1]])[engine.positions].clamp(max=width - 1)[:, None]
    passes = (exact,) if rounded is exact else (exact, rounded)
    ours, *others = (narrowed(picked(alone.logits, engine.positions), width) for alone in passes)
    figures = by_row(_figures, ours, following, engine.values, *others)

    def closeness(side: int) -> Closeness:
        log_probability, kl, same_top, in_top_five = figures[:, side].unbind(1)
        return Closeness(
            log_probability=log_probability.tolist(),
            kl=kl.tolist(),
            same_top=same_top.bool().tolist(),
            in_top_five=in_top_five.bool().tolist(),
        )

    return Agreement(
        input=planned.name,
        positions=engine.positions.tolist(),
        log_probability=figures[:, 0, 0].tolist(),
        engine=closeness(1),
        rounding=closeness(2 if others else 0),
    )


def _figures(exact: torch.Tensor, following: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Return [rows, sides, 4]: the four per-row fields of a `Closeness`, for `exact` itself and each of `others`.

    The logits are [rows, vocabulary]. `following` is [rows, 1], the id of each row's next token.
    """
    sides = [logits.log_softmax(1, dtype=torch.float64) for logits in (exact, *others)]
    tops = [side.topk(min(5, side.shape[1])).indices for side in sides]
    ours, our_top, probabilities = sides[0], tops[0], sides[0].exp()
    figures = [
        [
            theirs.gather(1, following)[:, 0],
            (ours - theirs).mul_(probabilities).sum(1),
            top[:, 0] == our_top[:, 0],
            (top[:, :1] == our_top).any(1) & (our_top[:, :1] == top).any(1),
        ]
        for theirs, top in zip(sides, tops, strict=True)
    ]
    return torch.stack([torch.stack(side, 1) for side in figures], 1)


def count_flips(agreement: Agreement, point: str, chosen: Rows, exact: StandalonePass, rounded: StandalonePass) -> None:
    """Add to `agreement` the tokens that the engine, and the rounded pass, route differently from the float32 pass.

    `chosen` is the engine's mask, [tokens, experts].
    """
    if point in exact.experts and point in rounded.experts:
        ours = exact.experts[point][chosen.positions]
        agreement.choices += len(ours)
        agreement.engine.flips += int((chosen.values != ours).any(1).sum())
        agreement.rounding.flips += int((rounded.experts[point][chosen.positions] != ours).any(1).sum())
