"""Check the log-probabilities that an engine returns for one position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from difftest.reference.output.ending import INCOMPLETE, Decode
from difftest.trace.sampling import Logprob

_BYTES = 4
"""The most bytes in a character, and so the most tokens."""
_FLOOR = -80.0
"""Below this a probability underflows in float32, and its logarithm may come back as minus infinity."""


def wrong_logprobs(
    entries: Sequence[Logprob], expected: np.ndarray, token: int, count: int, listed: Sequence[int], slack: float
) -> str | None:
    """Return what is wrong with `entries`, or None. They should cover `token`, the top `count` and the `listed` ids."""
    expected, returned = np.maximum(expected, _FLOOR), {entry.token for entry in entries}
    for wanted in (token, *listed):
        if wanted not in returned:
            return f"No log-probability is returned for token {wanted}."
    for entry in entries:
        if not 0 <= entry.token < len(expected):
            return f"A log-probability is returned for token {entry.token}, which is outside the vocabulary."
        right = expected[entry.token]
        if not abs(max(entry.value, _FLOOR) - right) <= slack:
            return f"The log-probability of token {entry.token} is {entry.value:.5g}, and its logits give {right:.5g}."
        # Listed tokens are numbered in the order of their list.
        if entry.rank is not None and not listed:
            first, last = (expected > right + slack).sum() + 1, (expected >= right - slack).sum()
            if not first <= entry.rank <= last:
                return f"Token {entry.token} is given the rank {entry.rank}, and its logits give {first}."
    count = min(count, len(expected))
    lowest = np.partition(expected, -count)[-count] if count else np.inf
    top = {token for token in returned if expected[token] >= lowest - slack}
    others = returned - {token, *listed}
    missing = set(np.flatnonzero(expected > lowest + slack).tolist()) - returned
    if missing or len(top) < count or others - top or len(others) > count:
        best = np.argsort(-expected, kind="stable")[:count].tolist()
        return f"Log-probabilities are returned for tokens {sorted(returned)}, and the {count} most likely are {best}."
    return None


def wrong_texts(entries: Sequence[Logprob], earlier: Sequence[int], decode: Decode) -> str | None:
    """Check the text that comes with each entry. A token that ends a split character has the whole character."""
    for entry in (entry for entry in entries if entry.text is not None):
        tails = ([*earlier[len(earlier) - count :], entry.token] for count in range(min(len(earlier), _BYTES) + 1))
        right = next((text for tail in tails if not (text := decode(tail, False)).endswith(INCOMPLETE)), "")
        # Some tokenizers drop the leading space of the first token, and the engine may put it back.
        if entry.text != right and entry.text != _after_itself(entry.token, decode):
            return f"The log-probabilities give token {entry.token} the text {entry.text!r}, and it is {right!r}."
    return None


def _after_itself(token: int, decode: Decode) -> str | None:
    alone = decode([token], False)
    return None if INCOMPLETE in alone else decode([token, token], False)[len(alone) :]
