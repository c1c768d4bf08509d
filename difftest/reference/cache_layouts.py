"""Convert the reference's cache to the layout in which one rank of an engine stores it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from difftest.reference.conventions import median_error, relative_error, sample
from difftest.reference.tables import derived

Arrange = Callable[[torch.Tensor], torch.Tensor]


def find_layout(
    kind: str, engine: torch.Tensor, reference: torch.Tensor, rank: int, ranks: int, rotary: int, value_scale: float = 1
) -> Arrange | None:
    """Return the conversion that best fits the engine's cache, or None if no known layout has the engine's shape.

    The first axis of both tensors is tokens (K/V and latent) or steps (conv and recurrent state). `rotary` is the
    number of channels at the end of a row whose rotary pairs may be interleaved. `value_scale` is the config's factor
    on the values. An engine may apply it after attention instead, and the attention output shows whether it did.
    """
    candidates = [*(_conv(engine, reference, ranks) if kind == "conv" else _by_head(kind, engine, rank, ranks, rotary))]
    if kind == "value" and value_scale != 1:
        scaled = candidates[0]
        candidates.append(lambda tensor: scaled(tensor) / value_scale)
    # Every layout converts each row independently, so a sample of rows is enough to choose one.
    theirs, ours = sample(engine), sample(reference)[:]
    tried = [(arrange, arrange(ours)) for arrange in candidates] if len(engine) == len(reference) else []
    fitting = [(arrange, laid_out) for arrange, laid_out in tried if laid_out.shape == theirs.shape]
    if not fitting:
        return None
    best, _ = fitting[0] if len(fitting) == 1 else min(fitting, key=lambda pair: median_error(theirs, pair[1]))
    if kind != "key" or engine.shape[-1] % 2:
        return best
    plain = best(reference)
    rotate = _fit_rotation(engine, plain)
    # The rotation is fitted to the data, so it always lowers the error a little, and it would also fit a fault that
    # rotates most rows. It is therefore used only if it halves the median error and at most doubles any row's.
    before, after = relative_error(engine, plain), relative_error(engine, derived(rotate, plain))
    if after.median() < 0.5 * before.median() and bool((after <= 2 * before).all()):
        return lambda tensor: rotate(best(tensor))
    return best


def _fit_rotation(engine: torch.Tensor, reference: torch.Tensor) -> Arrange:
    """Return a function that rotates each rotary pair by one fitted angle, the same for every row.

    Keys differ in this way when an engine counts positions from 1. Attention depends only on relative positions, so the
    attention output shows whether the queries were rotated equally.
    """

    def pairs(tensor: torch.Tensor) -> torch.Tensor:
        return torch.complex(*tensor.float().chunk(2, -1))

    rotation = (pairs(engine) * pairs(reference).conj()).sum((0, 1)).sgn()
    return lambda tensor: torch.view_as_real(pairs(tensor) * rotation).mT.flatten(-2)


def _by_head(kind: str, engine: torch.Tensor, rank: int, ranks: int, rotary: int) -> Iterator[Arrange]:
    """Yield the candidate layouts of a cache that is [rows, heads, ...] and sharded by head."""

    def share(tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's heads. With fewer heads than ranks, neighbouring ranks hold the same head."""
        heads = engine.shape[1]
        copies = max(1, heads * ranks // tensor.shape[1])
        return tensor.repeat_interleave(copies, 1)[:, rank * heads : (rank + 1) * heads] if ranks > 1 else tensor

    def like_engine(tensor: torch.Tensor) -> torch.Tensor:
        same_but_for_ones = [n for n in tensor.shape[1:] if n != 1] == [n for n in engine.shape[1:] if n != 1]
        return tensor.reshape(len(tensor), *engine.shape[1:]) if same_but_for_ones else tensor

    yield lambda tensor: like_engine(share(tensor))
    if kind == "state":
        yield lambda tensor: like_engine(share(tensor).mT)
    elif kind in ("key", "latent") and rotary % 2 == 0:
        yield lambda tensor: _regroup(share(tensor), rotary, (2, -1))
        yield lambda tensor: _regroup(share(tensor), rotary, (-1, 2))


def _regroup(tensor: torch.Tensor, width: int, shape: tuple[int, int]) -> torch.Tensor:
    """Reorder the last `width` channels from split halves to interleaved pairs, or back. Attention is unaffected."""
    return torch.cat([tensor[..., :-width], tensor[..., -width:].unflatten(-1, shape).mT.flatten(-2)], -1)


def _conv(engine: torch.Tensor, reference: torch.Tensor, ranks: int) -> Iterator[Arrange]:
    """Yield the layout of a conv state, which is [steps, channels, columns] in the reference.

    The engines keep one column fewer than transformers, and some put the channels last.
    """
    if engine.ndim != 3 or reference.ndim != 3:
        return
    flipped = engine.shape[1] < engine.shape[2]
    held = engine.mT if flipped else engine
    columns = held.shape[2]
    channels = torch.arange(reference.shape[1])
    if ranks > 1 and held.shape[1] < len(channels) and columns <= reference.shape[2]:
        # A rank holds a slice of each of several projections, whose sizes only the model code knows. So each of its
        # channels is matched to the nearest channel of the reference.
        theirs, ours = (t[..., -columns:].transpose(0, 1).flatten(1).float() for t in (held, reference))
        channels = torch.cdist(theirs, ours).argmin(1)
    yield lambda tensor: tensor[:, channels, -columns:].mT if flipped else tensor[:, channels, -columns:]
