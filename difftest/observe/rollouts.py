"""Score rollouts from an engine's logits. Nothing else is recorded, and the sampler is not asked."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from difftest.findings import Stage
from difftest.observe.probe import Probe
from difftest.observe.wrapping import wrapped
from difftest.trace import records
from difftest.trace.capture import Aligned, Span
from difftest.trace.plan import Plan
from difftest.trace.rollouts import Formula, Rollouts

ROWS = 128
"""The rows of logits that are held at a time."""
LIKELIEST = 1024
"""The tokens that are sorted to find the edge of top-p. Further down, a token adds next to nothing to the mass."""
_NEAR_THE_EDGE = 0.03


def log_probabilities(
    logits: torch.Tensor, tokens: torch.Tensor, formula: Formula
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-probabilities of `tokens` [rows] under `logits` [rows, vocabulary], and their `Scores.slack`."""
    scaled = (logits.float() / formula.temperature).log_softmax(1)
    values = scaled.gather(1, tokens[:, None])[:, 0]
    if not formula.truncates:
        return values, torch.zeros_like(values)
    top = scaled.topk(min(max(LIKELIEST, formula.top_k + 1), scaled.shape[1])).values
    edges = formula.top_p + torch.tensor([0, -_NEAR_THE_EDGE, _NEAR_THE_EDGE], device=top.device)
    cumulative = top.exp().cumsum(1)
    mass, less, more = kept_mass(cumulative, edges if formula.top_p < 1 else edges.clamp(min=1), formula.top_k).unbind(
        1
    )
    # The edge moves by one token at most, which on a flat distribution is far less than `_NEAR_THE_EDGE`.
    last = torch.searchsorted(cumulative, mass[:, None].contiguous()).clamp(max=top.shape[1] - 1)
    one = top.gather(1, last)[:, 0].exp()
    less, more = torch.maximum(less, mass - one), torch.minimum(more, mass + one)
    return values - mass.log(), torch.maximum(mass / less, more / mass).log()


def kept_mass(cumulative: torch.Tensor, top_p: torch.Tensor, top_k: int) -> torch.Tensor:
    """Return the probability [rows, values] that top-k, and then each of `top_p` [values], keeps.

    `cumulative` [rows, tokens] sums the probabilities of the likeliest tokens.
    """
    limited = 0 < top_k <= cumulative.shape[1]
    total = cumulative[:, top_k - 1 : top_k] if limited else torch.ones_like(cumulative[:, :1])
    wanted = total * top_p.clamp(max=1)
    last = torch.searchsorted(cumulative, wanted)
    return torch.where(
        last < cumulative.shape[1], cumulative.gather(1, last.clamp(max=cumulative.shape[1] - 1)), wanted
    )


def install(probe: Probe, plan: Plan, aligned: Aligned, rollouts: str, out: str) -> Callable[[], None]:
    """Make the probe append lines of [input, index of the `Scores`, tokens, values] to a file in the folder `out`."""
    items = {rollout.name: rollout for rollout in records.read(Path(rollouts), Rollouts).items}
    sources = {
        name: [torch.tensor(rollout.sources(scores.formula), dtype=torch.long).view(-1, 3) for scores in rollout.scores]
        for name, rollout in items.items()
    }
    hooks = ExitStack()
    file = hooks.enter_context(Path(out, f"scores-{probe.rank}.jsonl").open("a", buffering=1))  # noqa: SIM115

    def score(span: Span, start: int, logits: torch.Tensor) -> None:
        for index, (scores, wanted) in enumerate(zip(items[span.input].scores, sources[span.input], strict=True)):
            at, rows, tokens = wanted[(wanted[:, 1] >= start) & (wanted[:, 1] < start + len(logits))].unbind(1)
            values, _ = log_probabilities(logits[rows - start], tokens.to(logits.device), scores.formula)
            file.write(json.dumps([span.input, index, at.tolist(), values.tolist()]) + "\n")

    def record_logits(original: Any, compute: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        assert probe.step is not None
        step, probe.step = probe.step, None  # the extra calls of the head must not be recorded
        try:
            for span in (span for span in step.spans if span.parents is None):
                first = max(span.start, len(items[span.input].prompt) - 2)
                for start in range(first, end := span.start + len(span.ids), ROWS):
                    rows = span.row - span.start + torch.arange(start, min(start + ROWS, end))
                    with step.reading(Stage.LOGITS):
                        if (logits := compute(rows)) is not None:
                            score(span, start, logits)
        finally:
            probe.step = step

    hooks.enter_context(wrapped(probe, "record_logits", record_logits))
    for name in ("record_sampled", "record_caches", "record_committed_states"):
        hooks.enter_context(wrapped(probe, name, lambda original, what: None))
    return hooks.close
