"""Find the order in which an engine's vision tower holds an image's patches, if it is not the reference's."""

from __future__ import annotations

from typing import Any

import torch

from difftest.reference.conventions import relative_error

NOTE = "The engine's vision tower holds the patches in another order, in which they were compared."
_SAME_ROW, _OTHER_ROW = 0.05, 0.5
_CHUNK = 1024


def can_differ(module: Any, pixels: torch.Tensor) -> bool:
    """Return whether a tower's first module may be given its patches in another order.

    It must take patches and add their positions. Its output then shows whether the engine knows where each one belongs.
    """
    return pixels.ndim <= 3 and any("pos" in name for name, _ in module.named_parameters())


def matching(engine: torch.Tensor, reference: torch.Tensor) -> torch.Tensor | None:
    """Return the engine's row for each of the reference's, if it has the same rows in another order."""
    if engine.shape != reference.shape or not relative_error(engine, reference).max() > _OTHER_ROW:
        return None
    engine, reference = engine.float(), reference.float()
    ours, theirs = (side.norm(dim=1).sort().values for side in (engine, reference))
    if not torch.allclose(ours, theirs, rtol=_SAME_ROW):
        return None  # a cheap test, since the search is quadratic
    rows = torch.cat([torch.cdist(part, engine).argmin(1) for part in reference.split(_CHUNK)])
    return rows if relative_error(engine[rows], reference).max() < _SAME_ROW else None
