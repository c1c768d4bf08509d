"""Record which experts the reference routes each token to, and how close each choice was to a tie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from difftest.reference.captured import Rows
from difftest.reference.tables import packed
from difftest.trace.plan import Point
from difftest.trace.replay import Routing

_MATMULS = ("linear", "matmul", "mm", "__matmul__")
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Choice:
    chosen: torch.Tensor
    """[tokens, experts], true for the experts that each token is routed to."""
    margin: torch.Tensor
    """[tokens]: how far the router logits must move to change the choice, relative to the largest logit."""
    logits: torch.Tensor
    """[tokens, experts]"""


class RouterWatch(TorchFunctionMode):
    """A torch function mode that finds a router by its operations: a matmul to one score per expert, then `topk`."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._products: dict[int, torch.Tensor] = {}
        self._selections: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._settled: Choice | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _MATMULS and not self._selections and self._per_token(result):
            self._products[result.shape[-1]] = _table(result)
        elif name == "topk" and args and self._per_token(args[0]):
            self._selections.append((_table(args[0]), result[1].reshape(self._tokens, -1).cpu()))
        return result

    def settle(self) -> None:
        """Free the tensors that `choice` will not need. Called after the module has run, as every layer has a watch."""
        narrowest = sorted(self._products.items())[:1]
        if self._selections:
            self._settled, narrowest = self.choice(None), []
        self._products, self._selections = dict(narrowest), []

    def choice(self, engine_k: int | None) -> Choice | None:
        """Return the router's choice, or None if no router was recognised.

        If the router selects without `topk`, the top `engine_k` entries of the narrowest matmul output are used.
        """
        if self._settled is not None:
            return self._settled
        selections = self._selections
        if not selections and engine_k and self._products:
            logits = self._products[min(self._products)]
            selections = [(logits, logits.topk(min(engine_k, logits.shape[1])).indices)]
        if not selections or selections[-1][0].shape[1] not in self._products:
            return None
        scores, indices = selections[-1]
        logits = self._products[scores.shape[1]]
        gaps = [_gap_in_logits(earlier, picked.shape[1], logits) for earlier, picked in selections]
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, indices, True)
        return Choice(chosen, torch.stack(gaps).amin(0) / logits.abs().amax(1), logits)

    def _per_token(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.ndim > 1 and tensor.shape[-1] <= _MAX_EXPERTS and tensor.numel() == self._tokens * tensor.shape[-1]
        )


def _table(tensor: torch.Tensor) -> torch.Tensor:
    """Return a float32 copy on the CPU, as [tokens, width]."""
    return tensor.detach().reshape(-1, tensor.shape[-1]).to("cpu", torch.float32, copy=True)


def _gap_in_logits(scores: torch.Tensor, k: int, logits: torch.Tensor) -> torch.Tensor:
    """Return the gap between each token's last chosen and first rejected score, converted to logits: [tokens]."""
    if k >= scores.shape[1]:
        return torch.full((len(scores),), torch.inf)
    last, first_left = in_logits(scores, logits).topk(k + 1).values[:, -2:].unbind(1)
    return last - first_left


def in_logits(scores: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Convert the input of `topk`, so that a difference between two scores is at most that between their logits.

    `scores` may hold the logits, their softmax, their sigmoid, or scores of expert groups.
    """
    if scores.shape != logits.shape:  # groups, each scored by one expert or by the sum of two
        return 2 * scores
    kept = scores.isfinite() & (scores != 0)  # an earlier choice of groups masks the rest
    if torch.allclose(scores[kept], logits[kept], rtol=0.02, atol=1e-6):
        return scores
    if torch.allclose(scores[kept], logits.softmax(1)[kept], rtol=0.02, atol=1e-9):
        return scores.clamp(min=0).log()
    return 4 * scores  # a sigmoid's slope is at most a quarter


@contextmanager
def watch_routers(model: Any, points: list[Point], tokens: int) -> Iterator[dict[str, RouterWatch]]:
    """Watch every router during one forward pass. Yields point -> its watch, filled in as the modules run."""
    watches: dict[str, RouterWatch] = {}

    def enter(name: str, module: Any, args: Any) -> None:
        watches[name] = RouterWatch(tokens).__enter__()

    def leave(name: str, module: Any, args: Any, output: Any) -> None:
        watches[name].__exit__(None, None, None)
        watches[name].settle()

    with ExitStack() as stack:
        for name, router_name in find_routers(model, points).items():
            module = model.get_submodule(router_name)
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(partial(leave, name), prepend=True, always_call=True))
        yield watches


def find_routers(model: Any, points: list[Point]) -> dict[str, str]:
    """Map each part with experts to the part that routes for it: itself, or a sibling router in the same block."""
    parts = [(point, model.get_submodule(point.name)) for point in points if point.kind == "part" and not point.tower]
    beside = {point.block: point.name for point, module in parts if _is_router(point.name, module)}
    return {point.name: beside.get(point.block, point.name) for point, module in parts if _has_experts(module)}


def _is_router(name: str, module: torch.nn.Module) -> bool:
    return "router" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower() and not _has_experts(module)


def _has_experts(module: torch.nn.Module) -> bool:
    return any("expert" in f"{name} {type(child).__name__}".lower() for name, child in module.named_modules())


def logit_noise(exact: Choice, rounded: Choice) -> torch.Tensor:
    """Return how far the noise pass moves a router logit, relative to each token's largest logit: [tokens]."""
    squares = (rounded.logits - exact.logits).square().mean(1)
    return squares.clamp(min=squares.mean()).sqrt() / exact.logits.abs().amax(1)


def as_mask(ids: Rows, experts: int) -> Rows:
    """Convert [tokens, k] expert ids to a [tokens, experts] mask.

    Ids out of range are dropped. An id past the last expert is a shared expert that the engine fused with the others.
    """
    values = ids.values.long()
    values = values.where((values >= 0) & (values < experts), experts)
    mask = torch.zeros(len(values), experts + 1, dtype=torch.bool).scatter(1, values, True)
    return Rows(mask[:, :experts], ids.positions, ids.steps)


def compare_choices(name: str, point: str, rows: Rows, ranks: list[Rows], exact: Choice, rounded: Choice) -> Routing:
    """Compare the engine's routing at one point with the float32 pass (`exact`) and the noise pass (`rounded`).

    `rows` gives the positions that the engine ran. `ranks` holds each rank's [tokens, experts] mask, and is empty if
    the engine's choices cannot be read.
    """
    ours, positions = exact.chosen[rows.positions], rows.positions.tolist()
    choices = {
        str(positions[row]): [mask[row].nonzero()[:, 0].tolist() for mask in (theirs.values, ours)]
        for theirs in ranks
        if theirs.values.shape == ours.shape
        for row in (theirs.values != ours).any(1).nonzero()[:, 0].tolist()
    }
    return Routing(
        input=name,
        point=point,
        experts=ours.shape[1],
        reached=ours.any(0).nonzero()[:, 0].tolist(),
        positions=packed(rows.positions),
        steps=packed(rows.steps),
        margin=packed(exact.margin[rows.positions]),
        flipped=[str(position) in choices for position in positions] if ranks else None,
        noise_flipped=(rounded.chosen[rows.positions] != ours).any(1).tolist(),
        choices=choices,
    )
