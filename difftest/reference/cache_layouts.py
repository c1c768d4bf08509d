"""Lay the reference's cache out as one rank of an engine holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from difftest.reference.conventions import misfit, relative_error, sample
from difftest.reference.tables import derived

Arrange = Callable[[torch.Tensor], torch.Tensor]


def arrangement(
    kind: str, engine: torch.Tensor, reference: torch.Tensor, rank: int, ranks: int, rotary: int
) -> Arrange | None:
    """The best fitting of the known layouts, or None if none has the engine's shape.

    Both tensors have rows or steps first. `rotary` is the width at the end of a row whose pairs may be interleaved.
    """
    candidates = _conv(engine, reference, ranks) if kind == "conv" else _by_head(kind, engine, rank, ranks, rotary)
    # Every layout treats each row alone, so a few rows choose among them.
    theirs, ours = sample(engine), sample(reference)[:]
    tried = [(arrange, arrange(ours)) for arrange in candidates] if len(engine) == len(reference) else []
    fitting = [(arrange, laid_out) for arrange, laid_out in tried if laid_out.shape == theirs.shape]
    if not fitting:
        return None
    best, _ = fitting[0] if len(fitting) == 1 else min(fitting, key=lambda pair: misfit(theirs, pair[1]))
    if kind != "key" or engine.shape[-1] % 2:
        return best
    plain = best(reference)
    turned = _turned(engine, plain)
    # Fitted to the data, it always helps a little, and it would follow a fault that turns most rows. So it is taken
    # only where it accounts for most of the error, and spoils no row that agreed.
    before, after = relative_error(engine, plain), relative_error(engine, derived(turned, plain))
    if after.median() < 0.5 * before.median() and bool((after <= 2 * before).all()):
        return lambda tensor: turned(best(tensor))
    return best


def _turned(engine: torch.Tensor, reference: torch.Tensor) -> Arrange:
    """Each rotary pair turned by one angle for all rows, as when an engine counts positions from 1.

    Attention sees only differences of position, so its own output shows whether the queries were turned alike.
    """

    def pairs(tensor: torch.Tensor) -> torch.Tensor:
        return torch.complex(*tensor.float().chunk(2, -1))

    turn = (pairs(engine) * pairs(reference).conj()).sum((0, 1)).sgn()
    return lambda tensor: torch.view_as_real(pairs(tensor) * turn).mT.flatten(-2)


def _by_head(kind: str, engine: torch.Tensor, rank: int, ranks: int, rotary: int) -> Iterator[Arrange]:
    def share(tensor: torch.Tensor) -> torch.Tensor:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        heads = engine.shape[1]
        copies = max(1, heads * ranks // tensor.shape[1])
        return tensor.repeat_interleave(copies, 1)[:, rank * heads : (rank + 1) * heads] if ranks > 1 else tensor

    def like_engine(tensor: torch.Tensor) -> torch.Tensor:
        same_but_for_ones = [n for n in tensor.shape[1:] if n != 1] == [n for n in engine.shape[1:] if n != 1]
        return tensor.reshape(len(tensor), *engine.shape[1:]) if same_but_for_ones else tensor

    yield lambda tensor: like_engine(share(tensor))
    if kind == "state":
        yield lambda tensor: like_engine(share(tensor).mT)
    elif kind != "value" and rotary % 2 == 0:
        yield lambda tensor: _regroup(share(tensor), rotary, (2, -1))
        yield lambda tensor: _regroup(share(tensor), rotary, (-1, 2))


def _regroup(tensor: torch.Tensor, width: int, shape: tuple[int, int]) -> torch.Tensor:
    """Rotary pairs from halves to neighbours, or back. Attention is the same either way."""
    return torch.cat([tensor[..., :-width], tensor[..., -width:].unflatten(-1, shape).mT.flatten(-2)], -1)


def _conv(engine: torch.Tensor, reference: torch.Tensor, ranks: int) -> Iterator[Arrange]:
    """The engines keep one column fewer than transformers, and some keep the channels last."""
    if engine.ndim != 3 or reference.ndim != 3:
        return
    flipped = engine.shape[1] < engine.shape[2]
    held = engine.mT if flipped else engine
    columns = held.shape[2]
    channels = torch.arange(reference.shape[1])
    if ranks > 1 and held.shape[1] < len(channels) and columns <= reference.shape[2]:
        # A rank has a slice of each of several projections, whose sizes only the model code knows.
        theirs, ours = (t[..., -columns:].transpose(0, 1).flatten(1).float() for t in (held, reference))
        channels = torch.cdist(theirs, ours).argmin(1)
    yield lambda tensor: tensor[:, channels, -columns:].mT if flipped else tensor[:, channels, -columns:]
