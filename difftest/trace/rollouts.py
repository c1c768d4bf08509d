"""The rollouts of an RL dump, with the log-probabilities that the dump, the reference and the engine give them.

Every per-token sequence has one value for each token of the completion, and NaN where there is none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

FILE = "rollouts.json"
SAMPLER, TRAINER = "logprobs", "trainer_logprobs"
"""The input keys with log-probabilities."""


@dataclass(frozen=True, kw_only=True)
class Formula:
    """How a token's log-probability is taken from the logits."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    row: int = 0
    """The offset from the row of logits that predicts the token."""
    token: int = 0
    """The offset from the token itself. A list that is shifted as a whole has both offsets."""

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def shifts(self) -> bool:
        return bool(self.row or self.token)


@dataclass(kw_only=True)
class Logged:
    """One of the dump's lists of log-probabilities."""

    values: Sequence[float]
    fit: int = 0
    """The index of the `Scores` whose formula explains it best."""
    retokenised_at: int | None = None
    """The first token whose value is that of another way to split the same text."""


@dataclass(kw_only=True)
class Scores:
    """A rollout's log-probabilities by one formula."""

    formula: Formula
    reference: Sequence[float]
    """transformers' in float32."""
    rounded: Sequence[float]
    """transformers' in the engine's dtype."""
    slack: Sequence[float]
    """How far a value moves if rounding takes one token across the edge of top-p or top-k."""
    engine: Sequence[float] | None = None


@dataclass(kw_only=True)
class Rollout:
    name: str
    mask: Sequence[int]
    logged: dict[str, Logged]
    """`SAMPLER`, and `TRAINER` if the dump has it."""
    sampling: Formula | None = None
    """The sampling parameters that the case or the dump states."""
    prompt: list[int] = field(default_factory=list)
    completion: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    """The first is by the stated temperature alone, as a trainer computes it."""
    near_ties: list[int] = field(default_factory=list)
    """The tokens that are predicted by a row whose choice of experts rounding can flip."""
    flips: list[int] = field(default_factory=list)
    """Those where transformers in the engine's dtype did choose other experts than in float32."""

    def sources(self, formula: Formula) -> list[tuple[int, int, int]]:
        """Return each token's index, with the row and the id that `formula` takes its value from."""
        ids, start = self.prompt + self.completion, len(self.prompt)
        return [
            (at, row, ids[start + at + formula.token])
            for at in range(len(self.completion))
            if 0 <= at + formula.token < len(self.completion)
            and (not formula.token or self.mask[at + formula.token])
            and 0 <= (row := start + at - 1 + formula.row) < len(ids)
        ]


@dataclass(kw_only=True)
class Rollouts:
    items: list[Rollout] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    """Why rollouts were left out, to follow "skipped for" -> how many."""
    adapter: str | None = None
    token_text: dict[str, str] = field(default_factory=dict)
    bfloat16_gaps: dict[str, float] = field(default_factory=dict)
    """In a float32 run, some rollouts that differ -> the mean gap that transformers in bfloat16 has on each."""
    decoded: bool = False
    """Whether the engine scored the completions in decode, and not in prefill."""
    failure: str | None = None
    """Why the engine did not score every token."""
