"""Find the order in which an engine's vision tower holds an image's patches, if it is not the reference's."""

from __future__ import annotations

from typing import Any

import torch

from difftest.reference.conventions import Convention, relative_error

NOTE = "The engine's vision tower holds the patches in another order, in which they were compared."
_SAME_ROW = 0.05
_GAIN = 10
"""The factor by which another order must cut the largest error."""
_CHUNK = 1024


def can_differ(module: Any, pixels: torch.Tensor) -> bool:
    """Return whether a tower's first module may be given its patches in another order.

    It must take patches and add their positions. Its output then shows whether the engine knows where each one belongs.
    """
    return pixels.ndim <= 3 and any("pos" in name for name, _ in module.named_parameters())


def matching(engine: torch.Tensor, reference: torch.Tensor) -> torch.Tensor | None:
    """Return the engine's row for each of the reference's, if it has the same rows in another order."""
    if engine.shape != reference.shape or not engine.is_floating_point():
        return None
    error = float(relative_error(engine, reference).max())
    if not error > max(1e-4, 4 * torch.finfo(engine.dtype).eps):
        return None
    limit = min(_SAME_ROW, error / _GAIN)
    engine, reference = engine.float(), reference.float()
    ours, theirs = (side.norm(dim=1).sort().values for side in (engine, reference))
    if not torch.allclose(ours, theirs, rtol=limit):
        return None  # a cheap test, since the search is quadratic
    # The distances between similar rows would be lost to rounding beside a large common part.
    centre = reference.mean(0)
    rows = torch.cat([torch.cdist(part, engine - centre).argmin(1) for part in (reference - centre).split(_CHUNK)])
    return rows if relative_error(engine[rows], reference).max() < limit else None


def closer(candidate: Convention, rows: torch.Tensor, reference: torch.Tensor) -> Convention:
    """Return `candidate` in its own order or in that of `rows`, whichever is closer to `reference`.

    The mean error decides, not the median: most patches of a page are blank, and agree in any order.
    """
    if any(copy.shape != reference.shape for copy in candidate.copies):
        return candidate
    both = candidate, candidate.reordered(rows)
    return min(both, key=lambda each: float(relative_error(each.copies[0], reference).nanmean()))
