"""Compare a near tie with each routing that rounding allows, where the engine does not show which one it took.

A fused kernel that routes internally returns only its output. With many experts most tokens are near a tie, so leaving
them out would leave most of the layer unchecked. The layer is run once more, on one row for each possible routing of
each such token, and the token is judged against the row that is closest to the engine's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from typing import Any

import torch

from difftest.observe.calls import returned_values
from difftest.reference.captured import CapturedInput
from difftest.reference.conventions import relative_error
from difftest.reference.injection import Visit
from difftest.reference.routing import RouterWatch, find_routers, in_logits
from difftest.trace import keys
from difftest.trace.plan import Plan
from difftest.trace.replay import near_tie

_MOST_ROUTINGS = 70
"""A token with more possible choices than this, which is four of eight tied experts, is left out."""


class _Undecided(Exception):
    """The router has reached a `topk` for which no choice was given."""

    def __init__(self, scores: torch.Tensor, logits: torch.Tensor, k: int) -> None:
        self.scores, self.logits, self.k = scores, logits, k


class _Steered(RouterWatch):
    """A mode that gives a router's `topk` calls the given results, each [tokens, k], and stops it at the next one."""

    def __init__(self, tokens: int, choices: list[torch.Tensor]) -> None:
        super().__init__(tokens)
        self._choices = iter(choices)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (getattr(func, "__name__", "") == "topk" and args and self._per_token(args[0])):
            return super().__torch_function__(func, types, args, kwargs)
        scores, shape = args[0], func(*args, **(kwargs or {}))[1].shape
        if (chosen := next(self._choices, None)) is None:
            table = scores.reshape(self._tokens, -1).float().cpu()
            wide = [logits for width, logits in sorted(self._products.items()) if width >= table.shape[1]]
            raise _Undecided(table, wide[0] if wide else table, shape[-1])
        chosen = chosen.to(scores.device).view(shape)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


class TiedTokens:
    """The near ties of one input, in the layers and steps for which the capture has no choice of experts."""

    def __init__(self, plan: Plan, captured: CapturedInput) -> None:
        self._plan, self._captured = plan, captured
        self._limit = near_tie(torch.finfo(getattr(torch, plan.dtype)).eps)
        self._calls: dict[str, tuple[Any, torch.Tensor]] = {}
        self.compared: dict[str, list[int]] = {}
        """Point -> the tied positions that were compared with every possible routing."""

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Keep the input of each layer that routes for itself, and that takes nothing but its tokens."""

        def keep(point: str, module: Any, args: Any, kwargs: Any) -> None:
            given = [value for value in (*args, *kwargs.values()) if value is not None]
            self._calls = {point: (module, given[0])} if len(given) == 1 else {}

        with ExitStack() as stack:
            for point, router in find_routers(model, self._plan.points).items():
                if point == router:
                    hook = partial(keep, point)
                    stack.enter_context(model.get_submodule(point).register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def closest(self, visit: Visit) -> torch.Tensor | None:
        """Return the visit's reference with each tied token routed as the engine's output suggests, or None."""
        name = visit.point.name
        if visit.side != "out" or name not in self._calls:
            return None
        module, given = self._calls.pop(name)
        shown = [rank.positions for rank in self._captured.stored(keys.join(name, keys.EXPERTS, 0))]
        unread = (~torch.isin(visit.engine.positions, torch.cat([torch.arange(0), *shown]))).nonzero()[:, 0]
        if not len(unread):
            return None
        tokens = given.reshape(-1, given.shape[-1])[visit.engine.positions[unread].to(given.device)]
        found, outputs = self._possible_outputs(module, tokens, given.ndim)
        if outputs is None or outputs.shape[1:] != visit.reference.shape[1:]:
            return None
        rows, closest = unread[found], visit.reference.clone()
        errors = relative_error(visit.engine.values[rows], outputs)
        for option in errors.argsort(descending=True).tolist():  # the best is written last
            closest[rows[option]] = outputs[option]
        self.compared[name] = visit.engine.positions[rows.unique()].tolist()
        return closest

    def _possible_outputs(
        self, module: Any, tokens: torch.Tensor, ndim: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each possible routing's token, [routings], and its output, [routings, width], for tied tokens.

        A router may choose groups first and then experts, so the choices are expanded one `topk` at a time.
        """
        rows, choices = torch.arange(len(tokens)), list[torch.Tensor]()
        while len(rows):
            try:
                with _Steered(len(rows), choices):
                    output = module.forward(tokens[rows.to(tokens.device)][(None,) * (ndim - 2)])
            except _Undecided as stop:
                rows, choices = self._expanded(rows, choices, stop)
            else:
                return rows, returned_values(output)[0].reshape(len(rows), -1).cpu() if choices else None
        return rows, None

    def _expanded(
        self, rows: torch.Tensor, choices: list[torch.Tensor], stop: _Undecided
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Repeat each row for each possible result of the next `topk`, and add those results to `choices`."""
        scores, reach = in_logits(stop.scores, stop.logits), (self._limit * stop.logits.abs().amax(1)).tolist()
        options = [possible_choices(row, stop.k, within) for row, within in zip(scores, reach, strict=True)]
        counts = torch.tensor([len(one) for one in options])
        source = torch.arange(len(rows)).repeat_interleave(counts)
        chosen = torch.tensor([choice for one in options for choice in one], dtype=torch.long).view(-1, stop.k)
        keep = ~torch.isin(rows[source], rows[counts == 0])
        if stop.scores.shape == stop.logits.shape:  # experts, not groups: a token with one routing is no tie
            keep &= rows[source].bincount()[rows[source]] > 1
        return rows[source][keep], [*(earlier[source][keep] for earlier in choices), chosen[keep]]


def possible_choices(scores: torch.Tensor, k: int, within: float) -> list[list[int]]:
    """Return each set of `k` experts in which none scores more than `within` below one that is left out.

    The list is empty if there are too many, or if the scores are not numbers.
    """
    values, order = (part.tolist() for part in scores.sort(descending=True, stable=True))
    if k >= len(values):
        return [order]
    if not math.isfinite(values[k - 1]) or math.isnan(values[0]):
        return []
    sure = sum(value - values[k] > within for value in values[:k])
    tied = range(sure, k + sum(values[k - 1] - value <= within for value in values[k:]))
    if math.comb(len(tied), k - sure) > _MOST_ROUTINGS:
        return []
    return [
        [*order[:sure], *(order[rank] for rank in taken)]
        for taken in combinations(tied, k - sure)
        if all(values[left] - values[taken[-1]] <= within for left in tied if left not in taken)
    ]
