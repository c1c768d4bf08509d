"""Recognise a rollout whose text was decoded and tokenised again, so that its ids and its values have parted.

Up to the first token that is split anew, both sides have the same context and agree. At that token the dump's value
comes from the same row of logits, but belongs to another token that spells the start of the same text.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from difftest.observe.rollouts import log_probabilities
from difftest.reference.rollouts.passes import RolloutPass
from difftest.trace.rollouts import Scores

_INVALID = "\ufffd"
"""What a tokenizer decodes a part of a character to."""
_LONGEST_PIECE = 32
_CUT = 3
"""The last tokens of a completion, which a cut to the length of the other list may have split."""
_CLOSE = 5.0
"""Two values are taken to be the same within this many times the typical gap of rounding."""


class Retokenising:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def first_token(self, run: RolloutPass, values: Sequence[float], scores: Scores) -> int | None:
        """Return the index of the token at which `values` turn to another split of the text, or None."""
        rollout, (gaps, limits) = run.rollout, run.compare(values, scores)
        if self._tokenizer is None or scores.formula.shifts or limits.agree(gaps):
            return None
        ids = rollout.completion
        anew = self._anew(rollout.prompt, ids)
        parted = next((at for at, pair in enumerate(zip(ids[:-_CUT], anew, strict=False)) if pair[0] != pair[1]), None)
        close = np.maximum(_CLOSE * limits.typical, 3 * gaps.noise)
        for index in np.flatnonzero(gaps.gap > close).tolist():
            if not limits.agree(gaps.where(np.arange(len(gaps.at)) < index)):
                break
            at = int(gaps.at[index])
            # Either the ids are the tokenizer's and the values the sampler's, or the other way round.
            others = self._spelling(ids[at:]) if parted is None else [anew[at]] if at == parted else []
            logits = run.logits(torch.tensor([len(rollout.prompt) + at - 1]))
            if others := [token for token in others if token != ids[at] and token < logits.shape[1]]:
                own = log_probabilities(logits, torch.tensor([ids[at]]), scores.formula)[0]
                theirs = own + (logits[0, others] - logits[0, ids[at]]) / scores.formula.temperature
                if float((theirs - values[at]).abs().min()) <= max(
                    close[index], abs(values[at]) / 256 * (run.dtype != "float32")
                ):
                    return at
        return None

    def _anew(self, prompt: list[int], ids: list[int]) -> list[int]:
        """Return the ids that the completion's text gives: alone or after the prompt, whichever is closer to `ids`."""

        def again(ids: list[int]) -> list[int]:
            return list(self._tokenizer(self._tokenizer.decode(ids), add_special_tokens=False)["input_ids"])

        def shared(other: list[int]) -> int:
            return next((at for at, pair in enumerate(zip(ids, other, strict=False)) if pair[0] != pair[1]), len(other))

        return max(again(ids), again(prompt + ids)[len(again(prompt)) :], key=shared)

    def _spelling(self, ids: list[int]) -> list[int]:
        """Return the tokens that may have been sampled where the text of `ids` starts, including those it drops."""
        ids = ids[:_LONGEST_PIECE]
        text = "".join(piece or "" for piece in self._tokenizer.convert_ids_to_tokens(ids))[:_LONGEST_PIECE]
        found = [self._vocabulary[text[:end]] for end in range(1, len(text) + 1) if text[:end] in self._vocabulary]
        invalid = self._partial_characters if self._tokenizer.decode(ids[:4]).startswith(_INVALID) else []
        return [*found, *invalid, *self._special]

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def _special(self) -> list[int]:
        return [token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special]

    @cached_property
    def _partial_characters(self) -> list[int]:
        texts = self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
        return [token for token, text in enumerate(texts) if text.startswith(_INVALID)]
