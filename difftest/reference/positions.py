"""Compare the M-RoPE positions that an engine gave a video input with transformers'.

The replay then runs on the engine's positions, so that the model is judged on the input that it really had.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.reference.captured import CapturedInput
from difftest.trace import keys
from difftest.trace.video import Positions

_INTERVALS = "second_per_grid_ts"


def compare(
    model: Any, ids: list[int], encoded: dict[str, Any], captured: CapturedInput, processed: Mapping[str, torch.Tensor]
) -> tuple[Positions, torch.Tensor] | None:
    """Return the comparison and the engine's positions, [3, 1, tokens], or None unless both sides have positions.

    `processed` holds the tensors of the engine's processor.
    """
    owner = next((module for module in model.modules() if hasattr(module, "get_rope_index")), None)
    ranks = captured.rows(keys.POSITIONS, range(len(ids)))
    if owner is None or not ranks or len(ranks[0].values) != len(ids):
        return None
    inputs = encoding.model_inputs(ids, encoded, model)
    if _INTERVALS in inputs:  # wrong intervals are a finding of their own
        theirs = processed.get(_INTERVALS, ())
        same_count = len(theirs) == len(encoded[_INTERVALS])
        inputs[_INTERVALS] = torch.as_tensor(theirs if same_count else encoded[_INTERVALS]).float().to(model.device)
    parameters = inspect.signature(owner.get_rope_index).parameters.values()
    if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in inputs for p in parameters):
        return None
    ours = owner.get_rope_index(**{p.name: inputs[p.name] for p in parameters if p.name in inputs})[0][:, 0].T.cpu()
    engine = ranks[0].values.to(ours.dtype)
    if engine.shape != ours.shape:
        return None
    is_text = inputs["mm_token_type_ids"][0].cpu() == 0 if "mm_token_type_ids" in inputs else None
    return difference(engine, ours, is_text), engine.T[:, None]


def difference(engine: torch.Tensor, ours: torch.Tensor, is_text: torch.Tensor | None) -> Positions:
    """Compare positions of shape [tokens, 3]."""
    expected = ours if is_text is None else _without_overlap(ours, is_text)
    overlaps = not torch.equal(expected, ours) and torch.equal(engine, expected)
    if not len(wrong := (engine != ours).any(1).nonzero()[:, 0]):
        return Positions()
    first = int(wrong[0])
    found = Positions(first=first, count=len(wrong), engine=engine[first].tolist(), reference=ours[first].tolist())
    found.overlaps = int(ours[:first].max()) if overlaps else None
    return found


def _without_overlap(positions: torch.Tensor, is_text: torch.Tensor) -> torch.Tensor:
    """Move each text that follows media, and all after it, so that it starts past every earlier position."""
    moved = positions.clone()
    for start in ((is_text[1:] & ~is_text[:-1]).nonzero()[:, 0] + 1).tolist():
        moved[start:] += (moved[:start].max() + 1 - moved[start, 0]).clamp_min(0)
    return moved
