"""The records of a model that ends in a pooled output: an embedding, the scores of classes, or one score."""

from __future__ import annotations

from dataclasses import dataclass

OUTPUT = "output"
"""The key of the tensor in a capture's ``pooled-N.safetensors``."""


@dataclass(kw_only=True)
class Pooling:
    """What the reference pass found out about a pooling model."""

    causal: bool
    """Whether a token's hidden state is independent of the tokens after it."""
    in_chunks: bool = False
    """Whether only the last token is pooled too, so that an engine can split a prompt or skip a cached prefix."""
    per_token: bool = False
    """Whether each token has an output of its own, as in token classification."""
    limit: int | None = None
    """The tokens to which the checkpoint cuts a longer text."""


@dataclass(kw_only=True)
class Pooled:
    """How an engine's output for one input relates to the reference's. Its error is in a `Series`."""

    input: str
    expected: str
    """What it was compared with, in words, such as "the mean of the tokens, normalised"."""
    prescribed: bool
    """Whether the checkpoint asks for that. If not, it is the closest of the usual choices."""
    found: str | None = None
    """Another way to pool, if that gives the engine's output and `expected` does not."""
    end_to_end: float | None = None
    """The relative distance from the reference running alone in float32."""
