"""Read the sizes that a capture's disk estimate needs from a checkpoint's config and its model."""

from __future__ import annotations

from typing import Any

import torch

from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import text_section
from difftest.reference.model import ReferenceModel
from difftest.reference.routing import find_routers
from difftest.trace.budget import Sizes
from difftest.trace.plan import Plan, PlannedInput

_WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_dim", "dim")
_CHANNELS, _DEFAULT_PATCH = 3, 14


def sizes_of(reference: ReferenceModel, plan: Plan, config: dict[str, Any]) -> Sizes:
    text = text_section(config)
    mixtures = find_routers(reference.model(plan.dtype), plan.points) if plan.reference else {}
    # A router that is a sibling of its experts reads the residual stream. The replay reproduces that stream only if all
    # the block's parts are captured.
    whole = {point.block for point in plan.points if mixtures.get(point.name, point.name) != point.name}
    types = text.get("layer_types")
    return Sizes(
        width=_first(text, _WIDTHS),
        vocabulary=_first(text, ("vocab_size",)) or plan.tokens or 0,
        ranks=reference.request.ranks,
        tower_elements={item.name: _in_tower(item, reference, config) for item in plan.inputs if item.media},
        mixtures={point.name for point in plan.points if point.name in mixtures or point.block in whole},
        layer_types=types if isinstance(types, list) else (),
    )


def _in_tower(planned: PlannedInput, reference: ReferenceModel, config: dict[str, Any]) -> int:
    """Estimate the number of elements in one tower activation for an input: patches or frames times width."""
    if planned.audio and len(planned.audio) == len(planned.media):
        encoder = next((value for key, value in config.items() if "audio" in key and isinstance(value, dict)), config)
        features = [value for value in reference.processor_outputs(planned).values() if getattr(value, "ndim", 0) == 3]
        return max((len(value) * max(value.shape) for value in features), default=0) * _first(encoder, _WIDTHS)
    tower = next((dict(leaves(value)) for key, value in config.items() if "vis" in key and isinstance(value, dict)), {})
    encoded = reference.processor_outputs(planned).values()
    pixels = max((value.numel() for value in encoded if torch.is_tensor(value)), default=0)
    patch = _first(tower, ("patch_size",)) or _DEFAULT_PATCH
    frames = _first(tower, ("temporal_patch_size",)) or 1
    return pixels // (_CHANNELS * frames * patch**2) * _first(tower, _WIDTHS)


def _first(section: dict[str, Any], keys: tuple[str, ...]) -> int:
    """Return the first positive integer under one of `keys`, or 0."""
    return next((section[key] for key in keys if type(section.get(key)) is int and section[key] > 0), 0)
