"""Cut an input down to the shortest stretch of its tokens that shows the same fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from difftest.bisect import judging
from difftest.bisect.answer import Shrunk
from difftest.bisect.localise import Blame
from difftest.bisect.probes import Prober, ProbeResult, Question
from difftest.trace.plan import PlannedInput

_FOR_ONE_START = 12
"""Where each round of probes costs a start of the engine."""


@dataclass(frozen=True)
class Cut:
    """Of an input's tokens, those from `start` up to `end`. From `decode` on they go through decode."""

    start: int
    decode: int
    end: int

    def apply(self, source: PlannedInput) -> Shrunk:
        ids = source.all_ids
        prompt, completion = ids[self.start : self.decode], ids[self.decode : self.end]
        return Shrunk(input=source.name, tokens_before=len(ids), token_ids=prompt, completion_ids=completion)


Shows = Callable[[Sequence[Cut]], list[bool]]


def shrink(prober: Prober, blame: Blame, doubtful: Sequence[str]) -> Shrunk | None:
    """None if no input of text shows the fault when it runs alone."""
    fault, inputs = blame.fault, {planned.name: planned for planned in prober.plan.inputs}
    names = [name for name in blame.starts if not inputs[name].media]
    if not names:
        return None
    source = inputs[min(names, key=lambda name: (blame.starts[name], inputs[name].derived))]
    block = judging.block_of(prober.plan, fault.within)
    blocks, ids = [block] if block else [], source.all_ids

    def same(look: ProbeResult) -> bool:
        return any((b.fault.location, b.fault.part) == (fault.location, fault.part) for b in look.blames(blocks))

    def question(cut: Cut) -> Question:
        planned = PlannedInput(name="shrunk", ids=ids[cut.start : cut.decode], decode_ids=ids[cut.decode : cut.end])
        decoded = f", the last {cut.end - cut.decode} in decode" if cut.decode < cut.end else ""
        asked = f'Tokens {cut.start}-{cut.end - 1} of "{source.name}" alone{decoded}'
        return Question(asked=asked, blocks=blocks, doubtful=doubtful, inputs=[planned])

    def shows(cuts: Sequence[Cut]) -> list[bool]:
        looks = prober.look([*map(question, cuts)], lambda look: "the same fault" if same(look) else "not that fault")
        return [*map(same, looks)]

    width = _FOR_ONE_START if prober.engine.holds_gpu else 1
    cut = shortest(Cut(0, len(source.ids), len(ids)), blame.starts[source.name], shows, width)
    return None if cut is None else cut.apply(source)


def shortest(whole: Cut, first_bad: int, shows: Shows, width: int = 1) -> Cut | None:
    """First from the end, then from the front. What it returns was seen to show the fault."""
    ends = [Cut(0, min(whole.decode, end), end) for end in range(first_bad + 1, whole.end + 1)]
    cut = _first_showing(ends, shows, width, last_shows=False)
    if cut is None:
        return None
    if cut.decode < cut.end - 1 and shows([Cut(0, cut.end - 1, cut.end)])[0]:
        cut = Cut(0, cut.end - 1, cut.end)
    starts = [Cut(start, cut.decode, cut.end) for start in reversed(range(cut.decode))]
    return _first_showing(starts, shows, width, last_shows=True)


def _first_showing(cuts: list[Cut], shows: Shows, width: int, *, last_shows: bool) -> Cut | None:
    """`cuts` grow in length. Most faults show in the shortest, or else need all of the longest, so those go first."""
    below, found = -1, len(cuts) - last_shows
    likely = [0, found - 1]
    while between := range(below + 1, found):
        spread = [between[len(between) * (index + 1) // (width + 1)] for index in range(width)]
        picks = sorted([*dict.fromkeys(index for index in (*likely, *spread) if index in between)][:width])
        results = shows([cuts[index] for index in picks])
        found = min([found, *(index for index, shown in zip(picks, results, strict=True) if shown)])
        below = max([below, *(index for index in picks if index < found)])
    return cuts[found] if found < len(cuts) else None
