"""Describe an error in words: the positions, heads and channels that it affects, and its pattern if it has one."""

from __future__ import annotations

import torch

from difftest.reference.conventions import relative_error
from difftest.trace.submodules import spans

_EXPLAINED = 0.2
"""A pattern is reported if it leaves less than this share of the error unexplained."""
_STANDS_OUT = 0.03
"""The share of the median channel's error that a channel must exceed to count as affected."""
_GROWTH_ROWS, _GROWTH_CORRELATION, _GROWTH_FACTOR = 12, 0.75, 2.0


def describe(
    engine: torch.Tensor, reference: torch.Tensor, positions: torch.Tensor, noise: float, head_size: int | None
) -> list[str]:
    """Return sentences that describe the error, or none if it is within rounding.

    Both tensors are [rows, width], and `positions` is [rows]. `noise` is a row's relative error from rounding alone.
    """
    engine, reference = engine.float(), reference.float()
    error = relative_error(engine, reference)
    bad = ~(error <= 3 * noise)
    if not bad.any():
        return []
    engine, reference = engine[bad], reference[bad]
    columns = _bad_columns(engine, reference, noise)
    where = f"position{'s' * (int(bad.sum()) > 1)} {spans(positions[bad].tolist())}"
    if head_size and engine.shape[1] % head_size == 0 and engine.shape[1] > head_size:
        by_head = columns.view(-1, head_size)
        heads, channels = by_head.any(1), by_head.any(0)
        where += "" if heads.all() else f"; head{'s' * (int(heads.sum()) > 1)} {_listed(heads)} of {len(heads)}"
        where += "" if _most(channels) else f"; channels {_listed(channels)} of each head's {head_size}"
    elif not _most(columns):
        where += f"; channels {_listed(columns)} of {len(columns)}"
    shape = _shape(engine[:, columns], reference[:, columns]) or _growth(error[bad], positions[bad])
    return [f"Affected: {where}.", *([shape] if shape else [])]


def _most(marked: torch.Tensor) -> bool:
    """Return whether over 80% are marked. A few channels always have small values, and so small errors."""
    return float(marked.float().mean()) > 0.8


def _listed(marked: torch.Tensor) -> str:
    return spans(marked.nonzero()[:, 0].tolist())


def _bad_columns(engine: torch.Tensor, reference: torch.Tensor, noise: float) -> torch.Tensor:
    """Return a [width] mask of the affected channels."""
    if not engine.isfinite().all():
        return ~engine.isfinite().all(0)
    distance, size = (engine - reference).norm(dim=0), reference.norm(dim=0)
    relative = distance / size.clamp_min(float(size.median()) + 1e-30)
    bad = relative > max(2 * noise, _STANDS_OUT * float(relative.median()))
    # Naming some channels implies that the others are correct, so their combined error must be within rounding.
    rest = float(distance[~bad].norm() / size[~bad].norm().clamp_min(1e-30))
    return bad if bad.any() and rest <= 1.5 * noise else torch.ones_like(bad)


def _shape(engine: torch.Tensor, reference: torch.Tensor) -> str | None:
    """Describe the error if it is NaN, zeros, a factor, an offset, a bias or a permutation."""
    if not engine.isfinite().all():
        return "The values there are NaN or infinite."
    if not engine.any():
        return "The values there are zeros."
    error = float((engine - reference).norm())

    def explains(model: torch.Tensor, values: torch.Tensor = engine) -> bool:
        return engine.numel() > 2 and float((values - model).norm()) < _EXPLAINED * error

    factor = float((engine * reference).sum() / reference.square().sum().clamp_min(1e-30))
    if explains(reference * factor):
        return f"The error is a constant factor: {factor:.4g} times the reference's values."
    if explains(reference + (offset := float((engine - reference).mean()))):
        return f"The error is a constant offset of {offset:.4g}."
    if len(engine) > 3 and explains(reference + (engine - reference).mean(0)):
        return "The error is an offset that differs by channel and is the same for every token, as a bias is."
    # Any two wide rows look similar once sorted, so this threshold is much stricter than `_EXPLAINED`.
    if float((engine.sort(1).values - reference.sort(1).values).norm()) < 0.02 * error:
        return "The values are the reference's in another order: a permutation of the channels."
    return None


def _growth(error: torch.Tensor, positions: torch.Tensor) -> str | None:
    """Describe the error if it grows steadily with position."""
    if len(error) < _GROWTH_ROWS:
        return None
    ranks = error.argsort().argsort().float()
    correlation = float(torch.corrcoef(torch.stack([ranks, positions.float()]))[0, 1])
    third = len(error) // 3
    early, middle, late = (float(part.median()) for part in (error[:third], error[third:-third], error[-third:]))
    if correlation > _GROWTH_CORRELATION and late > _GROWTH_FACTOR * early and late > 1.2 * middle > 1.44 * early:
        return f"The error grows with position, from about {early:.2g} to {late:.2g}."
    return None
