"""An engine's capture, measured against the reference: all that the judge needs, at a few numbers a token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from difftest.findings import Gap
from difftest.trace import keys
from difftest.trace.capture import Crash

Side = Literal["in", "out", "logits", "sampled", "key", "value", "latent", "conv", "state", "media"]


@dataclass(kw_only=True)
class Series:
    """One tensor of one input, row by row. The sequences are parallel, and may be lists or arrays."""

    input: str
    point: str
    side: Side
    order: int
    """When the reference reached it."""
    layer: int | None = None
    dtype: str
    """As the engine holds it."""
    positions: Sequence[int]
    steps: Sequence[int]
    """The engine's steps for this input, counted from 0."""
    error: Sequence[float]
    """Relative L2 distance of the engine from the float32 replay."""
    noise: Sequence[float]
    """The same for the replay in the engine's dtype: what rounding alone gives."""
    peak: Sequence[float] = field(default_factory=list)
    """For logits: the largest error of any one of them, over the largest logit."""
    peak_noise: Sequence[float] = field(default_factory=list)
    factor: float | None = None
    """Set where the engine's value is the reference's times this constant."""
    rank: int | None = None
    """Set where the ranks should agree and do not: the one that is furthest off."""

    @property
    def key(self) -> str:
        return keys.join(self.point, self.side)


@dataclass(kw_only=True)
class Routing:
    """A mixture of experts' choices for one input."""

    input: str
    point: str
    experts: int
    reached: list[int]
    positions: Sequence[int]
    steps: Sequence[int]
    margin: Sequence[float]
    """How far the router's logits must move to change the choice, over the largest logit."""
    flipped: list[bool] | None
    """Whether the engine chose otherwise. None where its choice cannot be read."""
    noise_flipped: list[bool]
    """Whether the replay in the engine's dtype chose otherwise."""
    choices: dict[str, list[list[int]]] = field(default_factory=dict)
    """Position of a flip -> the engine's experts, and the reference's."""


@dataclass(kw_only=True)
class Closeness:
    """Next-token distributions against those of the reference running alone in float32, row by row."""

    log_probability: list[float]
    """Of the token that follows in the input."""
    kl: list[float]
    same_top: list[bool]
    in_top_five: list[bool]
    """Whether each side's greedy token is among the other's five likeliest."""
    flips: int = 0


@dataclass(kw_only=True)
class Agreement:
    input: str
    positions: list[int]
    log_probability: list[float]
    """The reference's."""
    engine: Closeness
    rounding: Closeness
    """The reference's own, in the engine's dtype."""
    choices: int = 0
    """How many choices of experts the flips are counted among."""
    drift: dict[str, float] = field(default_factory=dict)
    """Block -> the relative error of its whole output, with all that has built up before it."""


@dataclass(kw_only=True)
class Served:
    """A run with the engine's own defaults and no hooks."""

    differs: bool = False
    """Whether it used CUDA graphs or compilation, and so differs from the observed run at all."""
    observed: bool = True
    """False where difftest cannot see into the engine, and this is all that there is."""
    log_probabilities: dict[str, list[float | None]] = field(default_factory=dict)
    """Input -> for each position, that of the token which follows."""
    agreements: list[Agreement] = field(default_factory=list)
    failure: str | None = None
    crash: Crash | None = None


@dataclass(kw_only=True)
class StepTaken:
    start: int
    batched: bool
    used_slot: bool


@dataclass(kw_only=True)
class Mismatch:
    """Tensors that could not be laid side by side."""

    input: str
    point: str
    side: Side
    layer: int | None = None
    engine: str
    reference: str


@dataclass(kw_only=True)
class Replay:
    series: list[Series] = field(default_factory=list)
    routings: list[Routing] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    fed: dict[str, list[int]] = field(default_factory=dict)
    """Input -> the ids that the engine's model was fed."""
    steps: dict[str, list[StepTaken]] = field(default_factory=dict)
    incomplete: dict[str, str] = field(default_factory=dict)
    """Input -> why some of its positions were not compared."""
    silent: dict[str, str] = field(default_factory=dict)
    """Point -> what the engine did not show of it."""
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
