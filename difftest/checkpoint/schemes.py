"""How quantisation formats name their tensors. Imports no torch."""

from __future__ import annotations

import re
from typing import Any

from difftest.checkpoint.layers import text_section

_SIDE = re.compile(
    r"(?P<module>.+)\.(?P<role>qweight|qzeros|scales|g_idx|SCB|(weight|input|output|activation)[._]\w[\w.]*|scale)"
)
_STACKED_SIDE = re.compile(r"(?P<parameter>.+?)_(?P<role>blocks|scales|scale|scale_inv|weight_scale|input_scale)")


def quantization_config(config: dict[str, Any]) -> tuple[str, Any] | None:
    """The dotted key under which ``config`` describes its quantisation, and that description."""
    for key in ("quantization_config", "compression_config"):
        if config.get(key) is not None:
            return key, config[key]
    nested = text_section(config).get("quantization_config")
    return None if nested is None else ("text_config.quantization_config", nested)


def weight_of(name: str) -> str | None:
    """The float tensor that a packed weight, a scale or a zero point stands in for or belongs to."""
    if match := _SIDE.fullmatch(name):
        return f"{match['module']}.weight"
    if match := _STACKED_SIDE.fullmatch(name):
        return match["parameter"]
    return None
