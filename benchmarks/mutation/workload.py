"""The plain serving workload that decides whether a mutant is silent. It shares nothing with difftest's workload."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

CONTEXT, STEP_TOKENS, BATCH, CACHE_TOKENS = 96, 48, 4, 128
"""The engine's limits. They are small, so that a few requests are chunked, queued and evicted."""
TOLERANCE = 1e-3
"""The change in a log-probability that counts as visible. Batching alone moves one by about 1e-6."""

Outputs = dict[str, dict[str, Any]]
"""Request name -> what its client received."""

_SYSTEM = "You are a helpful assistant. Answer in one short line.\n"


@dataclass(frozen=True)
class Request:
    name: str
    prompt: str
    max_tokens: int
    logprobs: int | None = None
    prompt_logprobs: bool = False
    min_tokens: int = 0
    seed: int | None = None
    bias: dict[str, float] = field(default_factory=dict)
    """Logit bias, by the token's spelling in the vocabulary."""
    options: dict[str, Any] = field(default_factory=dict)
    """The sampling parameters that both engines spell alike. The default temperature is 0."""


@dataclass(frozen=True)
class Round:
    """Requests that are sent together."""

    stream: bool
    requests: tuple[Request, ...]


_PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.8, "presence_penalty": 0.5}
_ROUNDS = (
    Round(
        True,
        (
            Request("question", _SYSTEM + "Why is the sky blue?", 6, logprobs=2),
            Request("stop string", "Once upon a time", 6),
            Request("scored", "def add(a, b): return a", 3, logprobs=1, prompt_logprobs=True),
            # The two bytes of "é", so that a character is split over two tokens.
            Request("penalties", "Un café, un thé", 6, bias={"Ã": 9.0, "©": 9.0}, options=_PENALTIES),
            Request("end token", "Say bye.", 5, min_tokens=2, bias={"<|end|>": 30.0}),
        ),
    ),
    Round(
        False,
        (
            Request("same prefix", _SYSTEM + "Name a large fish.", 4, logprobs=1),
            Request("stop token", "1, 2, 3, 4, 5, 6, 7, 8, 9 and then", 5),
            Request("top-k, top-p", "A poem:", 4, seed=7, options={"temperature": 0.7, "top_k": 12, "top_p": 0.8}),
            Request("min-p", "A name:", 4, seed=8, options={"temperature": 1.3, "min_p": 0.4}),
        ),
    ),
)


def rounds(stops: dict[str, dict[str, Any]]) -> list[Round]:
    """Return the workload, with the stop conditions that `choose_stops` gave."""

    def with_stop(request: Request) -> Request:
        return replace(request, options=request.options | stops.get(request.name, {}))

    return [replace(each, requests=tuple(map(with_stop, each.requests))) for each in _ROUNDS]


def choose_stops(outputs: Outputs) -> dict[str, dict[str, Any]]:
    """Choose a stop string and a stop token from a run without any, since a random model's text cannot be guessed."""
    text, tokens = outputs["stop string"]["text"], outputs["stop token"]["tokens"]
    middle = len(text) // 2
    return {
        "stop string": {"stop": [text[middle : middle + 3], "\n\n"]},
        "stop token": {"stop_token_ids": [tokens[2]]},
    }


def differences(expected: Outputs, got: Outputs) -> list[str]:
    """Return ``request: field`` for each field that visibly differs."""
    return [
        f"{name}: {key}"
        for name, fields in expected.items()
        for key, value in fields.items()
        if not _same(value, got.get(name, {}).get(key))
    ]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, abs_tol=TOLERANCE)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    return bool(first == second)
