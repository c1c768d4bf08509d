"""Faults that keep the engine from starting."""

from __future__ import annotations

from typing import Any

from benchmarks.detection.planted.parts import block


def repacking_raises(model: Any) -> None:
    def repack(layer: Any) -> None:
        layer.weight.data.mul_(layer.weight_scale)

    block(model).mlp.down_proj.quant_method.process_weights_after_loading = repack
