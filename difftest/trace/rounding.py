"""How an engine's quantised kernels and caches round values. The engine reports it, and the noise pass repeats it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Format = Literal["e4m3", "e5m2", "int8", "e2m1"]

_NAMES = {"e4m3": "FP8", "e5m2": "FP8 E5M2", "int8": "INT8", "e2m1": "FP4"}


@dataclass(frozen=True)
class Rounding:
    """A narrow number format, and which values of a [rows, columns] tensor share a scale."""

    format: Format
    rows: int = 0
    """The rows that share a scale, where 0 means all. For activations, 1 is a scale per token."""
    columns: int = 0
    static: bool = False
    """Whether the checkpoint gives the tensor's scale. With `columns`, each group has a further FP8 scale (NVFP4)."""
    power_of_two: bool = False
    symmetric: bool = True

    def __str__(self) -> str:
        if self.columns:
            shared = f"in blocks of {self.columns}"
        else:
            shared = "with a static scale" if self.static else "per row" if self.rows else "per tensor"
        return f"{_NAMES[self.format]} {shared}"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One quantised linear layer, or one layer's experts."""

    parameters: list[str] = field(default_factory=list)
    """The reference's parameters that it holds."""
    activations: Rounding | None = None
    weights: Rounding | None = None
    """The form in which the engine holds the weights, which need not be the checkpoint's."""


@dataclass(frozen=True, kw_only=True)
class QuantisedCache:
    """One layer's quantised K/V or latent cache."""

    layer: int
    rounding: Rounding
    scales: dict[str, list[float]] = field(default_factory=dict)
    """Cache kind -> the static scales that the engine uses: one, or one for each head."""


@dataclass(frozen=True, kw_only=True)
class WrongScale:
    """A cache for which the engine uses another scale than the checkpoint's."""

    layer: int
    kind: str
    tensor: str
    engine: float
    checkpoint: float
