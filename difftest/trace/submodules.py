"""What `difftest bisect` asks of an engine beyond a plan, and what the reference measures inside one part."""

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
    """The point itself, or a module with weights inside it. The attention core and the routes are the point's."""
    side: SiteSide

    @property
    def key(self) -> str:
        return keys.join(self.module, keys.INNER + self.side)


@dataclass(kw_only=True)
class Intervention:
    """A site at which the engine is given the reference's value."""

    site: Site
    partial: bool = False
    """Each rank holds a term of a sum there."""
    positions: dict[str, list[int]] | None = None
    """Input -> the only positions to overwrite."""


@dataclass(kw_only=True)
class RecordSpec:
    """The little that one job records."""

    points: list[str] = field(default_factory=list)
    compact: bool = False
    """Where the engine shows a block's residual stream, keep only that."""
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
    """One site, measured with the engine's values put in at the sites before it."""

    site: Site
    after: list[str] = field(default_factory=list)
    """The reference's modules without weights that ran since the previous site, such as an activation."""
    series: list[Series] = field(default_factory=list)
    """One for each input. Empty where the engine has no tensor that means the same."""
    patterns: dict[str, list[str]] = field(default_factory=dict)
    """Input -> which rows, heads or channels are off, and the error's shape."""
    partial: bool = False


@dataclass(kw_only=True)
class SubmoduleTrace:
    """One part's sites, in the order in which the reference reaches them."""

    passages: list[SiteMeasurement] = field(default_factory=list)
    rotary: bool = False
    router: str | None = None
    experts: str | None = None
    routes: dict[str, list[list[int]]] = field(default_factory=dict)
    """Input -> the experts that each position goes to."""


def spans(numbers: list[int], most: int = 6) -> str:
    """Such as ``0-3, 7``."""
    words = ranges(numbers)
    return ", ".join(words[:most]) + (f", ... ({len(set(numbers))} in all)" if len(words) > most else "")
