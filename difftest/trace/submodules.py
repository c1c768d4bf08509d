"""The records of `difftest bisect`: extra instructions for an engine, and the measurements inside one part."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from difftest.trace import keys
from difftest.trace.ranges import ranges
from difftest.trace.replay import Series

SiteSide = Literal["in", "out", "query", "key", "value", "attended", "routes"]
CORE_INPUTS: tuple[SiteSide, ...] = ("query", "key", "value")


@dataclass(frozen=True, kw_only=True)
class Site:
    """One tensor, with a row for each token, that passes through a point."""

    point: str
    module: str
    """The point, or a module with weights inside it. Attention core and routing sites use the point's name."""
    side: SiteSide

    @property
    def key(self) -> str:
        return keys.join(self.module, keys.INNER + self.side)


@dataclass(kw_only=True)
class Intervention:
    """A site at which the engine is given the reference's value."""

    site: Site
    partial: bool = False
    """Whether each rank holds a partial sum at the site."""
    positions: dict[str, list[int]] | None = None
    """Input -> the only positions to overwrite."""


@dataclass(kw_only=True)
class RecordSpec:
    """The subset of tensors that one bisect job records, and its interventions."""

    points: list[str] = field(default_factory=list)
    compact: bool = False
    """Whether to keep only a block's residual stream, if the engine exposes it."""
    caches: list[int] = field(default_factory=list)
    inside: list[str] = field(default_factory=list)
    """Parts whose sites are recorded."""
    sampled: bool = False
    logits: dict[str, int] = field(default_factory=dict)
    """Input -> the position from which a few rows of its logits are kept."""
    interventions: list[Intervention] = field(default_factory=list)
    values: str | None = None
    """The file of the reference's values for `interventions`, each under ``INPUT|site.key``."""


@dataclass(kw_only=True)
class SiteMeasurement:
    """The errors at one site, measured with the engine's values injected at the sites before it."""

    site: Site
    after: list[str] = field(default_factory=list)
    """The reference's modules without weights that ran since the previous site, such as an activation."""
    series: list[Series] = field(default_factory=list)
    """One series for each input. Empty if the engine has no tensor with the same meaning."""
    patterns: dict[str, list[str]] = field(default_factory=dict)
    """Input -> sentences on the affected rows, heads or channels, and on the error's pattern."""
    partial: bool = False
    hidden: list[str] = field(default_factory=list)
    """For an input of the attention core: the modules with weights that feed it, and whose output was not shown."""
    keeps_lengths: bool = True
    """Whether each head's vector has the reference's length, as it does if only its rotation is wrong."""
    wrong_unrotated: bool = False
    """Whether the lengths differ at position 0, which no rotary embedding turns, by more than one common factor."""


@dataclass(kw_only=True)
class SubmoduleTrace:
    """One part's sites, in the order in which the reference reaches them."""

    measurements: list[SiteMeasurement] = field(default_factory=list)
    rotary: bool = False
    router: str | None = None
    experts: str | None = None
    routes: dict[str, list[list[int]]] = field(default_factory=dict)
    """Input -> the experts that each position goes to."""


def spans(numbers: list[int], most: int = 6) -> str:
    """Format numbers as ranges, such as ``0-3, 7``. After `most` ranges, give only the total count."""
    words = ranges(numbers)
    return ", ".join(words[:most]) + (f", ... ({len(set(numbers))} in all)" if len(words) > most else "")
