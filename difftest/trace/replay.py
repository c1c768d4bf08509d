"""The measurements of a capture against the reference. These few numbers per token are all that the judge needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from difftest.findings import Gap
from difftest.trace import keys
from difftest.trace.capture import Crash
from difftest.trace.pooling import Pooled
from difftest.trace.rounding import WrongScale
from difftest.trace.video import Positions

Side = Literal[
    "in",
    "out",
    "logits",
    "sampled",
    "key",
    "value",
    "latent",
    "conv",
    "state",
    "cross-key",
    "cross-value",
    "media",
    "pooled",
]


@dataclass(kw_only=True)
class Series:
    """The per-row errors of one tensor of one input. The sequences are parallel, and may be lists or arrays."""

    input: str
    point: str
    side: Side
    order: int
    """The tensor's place in the order in which the reference reached the points."""
    layer: int | None = None
    dtype: str
    """The dtype in which the engine holds the tensor."""
    positions: Sequence[int]
    steps: Sequence[int]
    """The engine step of each row, counted from 0 for this input."""
    error: Sequence[float]
    """Relative L2 distance of the engine from the float32 replay."""
    noise: Sequence[float]
    """The same distance for the replay in the engine's dtype: the error from rounding alone."""
    peak: Sequence[float] = field(default_factory=list)
    """For logits, the largest error of any one logit, relative to the largest logit."""
    peak_noise: Sequence[float] = field(default_factory=list)
    gain: Sequence[float] = field(default_factory=list)
    """Where quantising dominates the noise: the signed error along the reference's row, so 0.1 is 10% too large.

    It is NaN for a row that tells nothing about the gain.
    """
    gain_noise: Sequence[float] = field(default_factory=list)
    factor: float | None = None
    """The constant factor between the engine's value and the reference's, if one explains the error."""
    rank: int | None = None
    """The rank that is furthest off, if the ranks should agree and do not. For a cache, the rank that holds it."""
    rejected: int = 0
    """How many of the rows, at the end, are those of rejected drafts. Their positions repeat."""

    @property
    def key(self) -> str:
        return keys.join(self.point, self.side)


@dataclass(kw_only=True)
class Routing:
    """The routing of one mixture of experts for one input."""

    input: str
    point: str
    experts: int
    reached: list[int]
    """The experts that the reference routed at least one token to."""
    positions: Sequence[int]
    steps: Sequence[int]
    margin: Sequence[float]
    """How far the router's logits must move to change the choice, relative to the largest logit."""
    flipped: list[bool] | None
    """Whether the engine chose different experts. None if its choice cannot be read."""
    noise_flipped: list[bool]
    """Whether the replay in the engine's dtype chose different experts."""
    choices: dict[str, list[list[int]]] = field(default_factory=dict)
    """Position of a flip -> the engine's experts, and the reference's."""
    noise: Sequence[float] = field(default_factory=list)
    """Only if the router itself is quantised: how far that moves its logits, in the unit of `margin`."""
    compared_ties: list[int] = field(default_factory=list)
    """The positions of near ties with no visible choice, whose output was compared with every possible routing."""


def near_tie(epsilon: float) -> float:
    """Return the largest `Routing.margin` that counts as a near tie, given the epsilon of the engine's dtype."""
    return max(2 * epsilon, 1e-5)


@dataclass(kw_only=True)
class Closeness:
    """A per-row comparison of next-token distributions with those of the float32 reference, without injection."""

    log_probability: list[float]
    """The log-probability of the input's next token."""
    kl: list[float]
    same_top: list[bool]
    in_top_five: list[bool]
    """Whether each side's greedy token is among the other's five likeliest."""
    flips: int = 0
    """The number of routing choices that differ from the float32 reference's."""


@dataclass(kw_only=True)
class Agreement:
    """The end-to-end figures for one input."""

    input: str
    positions: list[int]
    log_probability: list[float]
    """The float32 reference's log-probability of the input's next token."""
    engine: Closeness
    rounding: Closeness
    """The figures for the reference itself, run in the engine's dtype."""
    choices: int = 0
    """The number of routing choices among which the flips are counted."""
    drift: dict[str, float] = field(default_factory=dict)
    """Block -> the relative error of its entire output, including the error accumulated in earlier blocks."""


@dataclass(kw_only=True)
class Served:
    """The served run, with the engine's defaults and no hooks."""

    differs: bool = False
    """Whether it used CUDA graphs or compilation, and so differs from the observed run at all."""
    observed: bool = True
    """Whether there was an observed run too. False if difftest cannot read this release's internals."""
    log_probabilities: dict[str, list[float | None]] = field(default_factory=dict)
    """Input -> the log-probability of the next token at each position."""
    agreements: list[Agreement] = field(default_factory=list)
    failure: str | None = None
    crash: Crash | None = None


@dataclass(kw_only=True)
class StepTaken:
    """How the engine scheduled one step of an input."""

    start: int
    batched: bool
    used_slot: bool
    tokens: int = 0
    """The input's tokens in the step. This and the later fields are zero in early captures."""
    rows: int = 0
    """The tokens of all the step's requests."""
    requests: int = 0
    decoding: int = 0
    """How many of the requests are past their prompt."""
    drafts: int = 0
    """In a verify step, the most drafts that could be accepted. `tokens` then leaves out those that were not."""


def recomputed_from(steps: Sequence[StepTaken]) -> int | None:
    """Return the index of the first step that goes back to an earlier position, as a preempted request does."""
    later = range(1, len(steps))
    return next((n for n in later if steps[n].start < steps[n - 1].start + steps[n - 1].tokens), None)


@dataclass(kw_only=True)
class Mismatch:
    """Two tensors whose shapes could not be matched."""

    input: str
    point: str
    side: Side
    layer: int | None = None
    engine: str
    reference: str


@dataclass(kw_only=True)
class Decoded:
    """An input that the engine tokenised differently: each side's ids, decoded by the reference's tokenizer."""

    reference: str
    engine: str
    tokens: dict[str, str] = field(default_factory=dict)
    """Token id -> its text, for the ids of both sides."""


@dataclass(kw_only=True)
class Waveform:
    """The samples that the engine gave its feature extractor for one input, against the reference's."""

    input: str
    rate: int
    """The model's sample rate."""
    resampled_from: list[int]
    """The other rates among the input's files."""
    channels: int
    lossy: bool
    error: float | None = None
    """The relative distance of the worst clip. None if the engine's samples could not be read."""
    equal_power: bool = False
    """Whether the engine mixed two channels at equal power, where the reference takes their mean."""
    engine_samples: int = 0
    reference_samples: int = 0


@dataclass(kw_only=True)
class Replay:
    series: list[Series] = field(default_factory=list)
    routings: list[Routing] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    fed: dict[str, list[int]] = field(default_factory=dict)
    """Input -> the ids that the engine's model was fed."""
    decoded: dict[str, Decoded] = field(default_factory=dict)
    steps: dict[str, list[StepTaken]] = field(default_factory=dict)
    ran_on: dict[str, list[int]] = field(default_factory=dict)
    """Input -> the ranks that ran it. Empty if only rank 0 ran anything."""
    incomplete: dict[str, str] = field(default_factory=dict)
    """Input -> why some of its positions were not compared."""
    wrong_hits: dict[str, int] = field(default_factory=dict)
    """Input -> the length of a prefix-cache hit that no earlier request's tokens and images justify."""
    wrong_scales: list[WrongScale] = field(default_factory=list)
    screened: list[str] = field(default_factory=list)
    """The inputs that were compared only end to end, since screening found nothing unusual in them."""
    silent: dict[str, str] = field(default_factory=dict)
    """Point -> what the capture lacks for it: its input, its output or some steps."""
    pooled: list[Pooled] = field(default_factory=list)
    positions: dict[str, Positions] = field(default_factory=dict)
    """Input with a video -> how its M-RoPE positions compare."""
    waveforms: list[Waveform] = field(default_factory=list)
    other_filter: list[str] = field(default_factory=list)
    """The inputs whose images the engine resized with a bicubic filter, where the reference uses Lanczos."""
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
