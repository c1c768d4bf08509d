"""Rotary settings that fit small heads and a short context."""

from __future__ import annotations

from typing import Any

from difftest.checkpoint.tiny.defaults import WINDOW


def fitted_rotary(section: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return new rotary settings for the text ``section``, given the ``model`` built from it."""
    key = "rope_parameters" if "rope_parameters" in section else "rope_scaling"
    rope = section.get(key)
    if not isinstance(rope, dict):
        return {}
    if all(isinstance(each, dict) for each in rope.values()):  # one set per kind of layer
        fitted = {kind: _within_context(each, section) for kind, each in rope.items()}
    else:
        fitted = _within_context(rope, section) | _mrope_sections(model)
    return {} if fitted == rope else {key: fitted}


def _within_context(rope: dict[str, Any], section: dict[str, Any]) -> dict[str, Any]:
    positions, original = section.get("max_position_embeddings"), rope.get("original_max_position_embeddings")
    if not positions or not original or original <= positions:
        return rope
    original = max(WINDOW, int(positions / (rope.get("factor") or 1)))
    fitted = rope | {"original_max_position_embeddings": original}
    return fitted | ({"factor": positions / original} if rope.get("factor") else {})


def _mrope_sections(model: Any) -> dict[str, Any]:
    """Return the M-RoPE sections for time, height and width, which must add up to the number of frequencies."""
    for module in model.get_decoder().modules():
        if hasattr(module, "inv_freq") and (shares := getattr(module, "mrope_section", None)):
            count = module.inv_freq.numel()
            rest = [share * count // sum(shares) for share in shares[1:]]
            # Nearly equal sections, of which the first is the largest, are interleaved and not contiguous.
            interleaved = {"mrope_interleaved": True} if shares[0] >= max(shares[1:]) else {}
            return {"mrope_section": [count - sum(rest), *rest], **interleaved}
    return {}
