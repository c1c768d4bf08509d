"""Choose the drafts that an engine verifies for difftest's requests.

A drafter cannot guess forced tokens, so with its own drafts every verify step would reject all of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from difftest.observe.probe import Probe
from difftest.observe.sampler import SamplerTap
from difftest.trace.paths import ServingPath
from difftest.trace.plan import PlannedInput
from difftest.trace.sampling import OutputRequest
from difftest.trace.speculation import deepest_path, path_to

_PARTIAL, _NONE, _FULL = range(3)
_FIRST_SPECIAL = 8
"""Many vocabularies start with a few special tokens."""
_WRONG_EVERY = 4
"""In the output stage's default requests, one draft in this many is not the token with the highest logit."""


class DraftScript:
    """The script of one rank. Every rank of an engine makes the same choices."""

    def __init__(self, probe: Probe, sampler: SamplerTap, *, weighs_drafts: bool) -> None:
        """`weighs_drafts`: the verifier uses the drafter's probabilities, which other drafts would not fit."""
        self._probe, self._sampler, self._weighs_drafts = probe, sampler, weighs_drafts
        self._steps: Counter[str] = Counter()

    def covers(self, request: str) -> bool:
        """Return whether the script replaces this request's drafts."""
        return self._probe.planned(request) is not None or self._steered(request) is not None

    def wants_branch(self, request: str, position: int) -> bool:
        """Return whether the next verify step should be a tree, where the engine leaves its shape open."""
        return self._outcome(request) == _PARTIAL if self._probe.planned(request) else position % 2 == 1

    def drafts(self, request: str, position: int, parents: Sequence[int]) -> list[int]:
        """Return the tokens of rows 1 and up, for a verify step whose row 0 is at `position`."""
        main = deepest_path(parents)
        if planned := self._probe.planned(request):
            accepted = self._accepted(request, planned, len(main) - 1)
            self._steps[request] += 1
            choices = [_forced(planned, position + depth, len(parents)) for depth in range(len(main))]
            wrong = accepted + 1
        else:
            steered = self._steered(request)
            assert steered is not None
            first = position - len(steered.ids)
            choices = [self._ranked(steered, first + depth, len(parents)) for depth in range(len(main))]
            wrong = None
        # The rows below a wrong draft hold the right tokens again, to tempt a verifier that goes on after a mismatch.
        right = [next(tokens) for tokens in choices]
        depths = [len(path_to(parents, row)) - 1 for row in range(len(parents))]
        return [
            right[depth] if row in main and depth != wrong else next(choices[depth])
            for row, depth in enumerate(depths)
            if row
        ]

    def _outcome(self, request: str) -> int:
        """Return the next verify step's outcome. Each request cycles through all three, from its own start."""
        return (self._steps[request] + self._probe.number_of(request)) % 3

    def _accepted(self, request: str, planned: PlannedInput, depth: int) -> int:
        # The request must still be running when it is aborted or preempted, or when the rest of its batch has started.
        if (
            planned.abort_after
            or planned.spare_pages
            or (planned.group == ServingPath.WIDE and not self._steps[request])
        ):
            return 0
        partial = max(1, depth // 2) if self._steps[request] < 3 else depth - 1
        return {_PARTIAL: partial, _NONE: 0, _FULL: depth}[self._outcome(request)]

    def _steered(self, request: str) -> OutputRequest | None:
        found = self._sampler.request_of(request)
        if found is None or found.steering is None or (self._weighs_drafts and found.sampling.temperature > 0):
            return None
        return found

    def _ranked(self, request: OutputRequest, step: int, most: int) -> Iterator[int]:
        """Return the draft for output token `step`, followed by other likely tokens."""
        step = max(0, step)
        logits = self._sampler.steered_logits(request, step)
        likely = logits.topk(min(most + 1, len(logits))).indices.tolist()
        is_wrong = (step + len(request.ids)) % _WRONG_EVERY == 0
        draft = request.drafts[step % len(request.drafts)] if request.drafts else likely[is_wrong]
        return iter([draft, *(token for token in likely if token != draft)])


def _forced(planned: PlannedInput, position: int, rows: int) -> Iterator[int]:
    """Return the token that is forced at `position`, followed by its neighbours in the vocabulary."""
    token = planned.all_ids[min(position, len(planned.all_ids) - 1)]
    return count(token, -1 if token > rows + _FIRST_SPECIAL else 1)
