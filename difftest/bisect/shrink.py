"""Shrink an input to the shortest span of its tokens that shows the same fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from difftest.bisect import judging
from difftest.bisect.answer import Shrunk
from difftest.bisect.localise import Blame
from difftest.bisect.probes import Prober, ProbeResult, Question
from difftest.trace.plan import PlannedInput

_GPU_ROUND = 12
"""The number of cuts to try in each round on a GPU, where every round costs an engine start."""


@dataclass(frozen=True)
class Cut:
    """The span `start:end` of an input's tokens. Tokens before `decode` are prefilled, and the rest are decoded."""

    start: int
    decode: int
    end: int

    def apply(self, source: PlannedInput) -> Shrunk:
        ids = source.all_ids
        prompt, completion = ids[self.start : self.decode], ids[self.decode : self.end]
        return Shrunk(input=source.name, tokens_before=len(ids), token_ids=prompt, completion_ids=completion)


Shows = Callable[[Sequence[Cut]], list[bool]]


def shrink(prober: Prober, blame: Blame, diverging: Sequence[str]) -> Shrunk | None:
    """Return the shortest input for the fault, or None if no text input shows it when run alone."""
    inputs = {planned.name: planned for planned in prober.plan.inputs}
    names = [name for name in blame.starts if not inputs[name].media]
    if not names:
        return None
    source = inputs[min(names, key=lambda name: (blame.starts[name], inputs[name].derived))]
    block = judging.block_of(prober.plan, blame.fault.within)
    blocks, ids = [block] if block else [], source.all_ids

    def same(probed: ProbeResult) -> bool:
        return any(found.place == blame.place for found in probed.blames(blocks))

    def question(cut: Cut) -> Question:
        planned = PlannedInput(name="shrunk", ids=ids[cut.start : cut.decode], decode_ids=ids[cut.decode : cut.end])
        planned.replica = source.replica
        planned.adapter = source.adapter
        decoded = f", the last {cut.end - cut.decode} in decode" if cut.decode < cut.end else ""
        asked = f'Tokens {cut.start}-{cut.end - 1} of "{source.name}" alone{decoded}'
        return Question(asked=asked, blocks=blocks, diverging=diverging, inputs=[planned])

    def shows(cuts: Sequence[Cut]) -> list[bool]:
        results = prober.ask(
            [*map(question, cuts)], lambda probed: "the same fault" if same(probed) else "the fault does not show"
        )
        return [*map(same, results)]

    width = _GPU_ROUND if prober.engine.uses_gpu else 1
    cut = shortest(Cut(0, len(source.ids), len(ids)), blame.starts[source.name], shows, width)
    return None if cut is None else cut.apply(source)


def shortest(full: Cut, first_bad: int, shows: Shows, width: int = 1) -> Cut | None:
    """Cut from the end, then from the front, trying `width` cuts per round. The result was seen to show the fault."""
    ends = [Cut(0, min(full.decode, end), end) for end in range(first_bad + 1, full.end + 1)]
    cut = _first_showing(ends, shows, width, last_shows=False)
    if cut is None:
        return None
    if cut.decode < cut.end - 1 and shows([Cut(0, cut.end - 1, cut.end)])[0]:
        cut = Cut(0, cut.end - 1, cut.end)
    starts = [Cut(start, cut.decode, cut.end) for start in reversed(range(cut.decode))]
    return _first_showing(starts, shows, width, last_shows=True)


def _first_showing(cuts: list[Cut], shows: Shows, width: int, *, last_shows: bool) -> Cut | None:
    """Return the first of `cuts`, which grow in length, that shows the fault. `last_shows` means the last is known to.

    Most faults either show in the shortest cut or need the longest, so those are tried before bisecting.
    """
    below, found = -1, len(cuts) - last_shows
    likely = [0, found - 1]
    while between := range(below + 1, found):
        spread = [between[len(between) * (index + 1) // (width + 1)] for index in range(width)]
        picks = sorted([*dict.fromkeys(index for index in (*likely, *spread) if index in between)][:width])
        results = shows([cuts[index] for index in picks])
        found = min([found, *(index for index, shown in zip(picks, results, strict=True) if shown)])
        below = max([below, *(index for index in picks if index < found)])
    return cuts[found] if found < len(cuts) else None
