"""The search over layers: block boundaries, then the inside of each block that diverges, then the proof.

The replay gives each block the engine's own input, so one pass judges every block apart from the others, however
the error grows or fades with depth. That pass only raises suspicion. What is reported comes from the closer look,
and "it matches" only from a trace of everything, since a block's sum can cover a small fault of one part.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from difftest.bisect import confirm, judging, localise
from difftest.bisect.journal import Journal
from difftest.bisect.localise import Blame
from difftest.bisect.probes import Prober, ProbeResult, Question
from difftest.findings import Finding
from difftest.judge import Evidence
from difftest.trace.plan import Plan, within
from difftest.trace.submodules import Intervention, Site, SubmoduleTrace, spans

_FIRST = 3
"""Where many blocks diverge, so many are opened first. One fault in every layer is common, and need not be traced."""


class LayerSearch:
    """After `run`, the attributes hold what was found."""

    evidence: Evidence

    def __init__(self, prober: Prober, journal: Journal) -> None:
        self.blames: list[Blame] = []
        self.examined: list[str] = []
        self.whole = False
        """Whether every part of every block was compared."""
        self._prober, self._journal, self._plan = prober, journal, prober.plan
        self._insides: dict[str, SubmoduleTrace] = {}

    def run(self, *, whole: bool) -> None:
        self._survey(whole=whole)
        accounted_for = self._narrow()
        if not accounted_for and not self.whole:
            self._survey(whole=True)
            if self._suspects() or self._places(self._blames()) != self._places(self.blames):
                self._narrow()

    def doubtful(self) -> list[str]:
        """The blocks, and the modules outside them, that diverge."""
        outer = [point for point in self._plan.points if point.block is None]
        places = {finding.location or "" for finding in judging.observed(self.evidence)}
        first_block = next((point for point in outer if point.kind == "block" and not point.tower), None)
        return [
            point.name
            for point in outer
            if any(within(place, point.name) for place in places)
            or (point is first_block and self._plan.embedding in places)
        ]

    def _survey(self, *, whole: bool) -> None:
        boundaries, words = Question(asked="Block boundaries"), partial(summary, self._plan)
        look = self._prober.everything(words) if whole else self._prober.look([boundaries], words)[0]
        self.evidence, self.whole = look.evidence, whole
        # A run that is held to a disk budget has not traced everything.
        closed = [*self.evidence.plan.closed_blocks()] if self.evidence.replay.series else []
        for start in range(0, len(closed), _FIRST):
            self._examine(closed[start : start + _FIRST])

    def _narrow(self) -> bool:
        """Returns whether the faults that it found account for the logits."""
        pending = self._suspects()
        batch, rest = (pending[:_FIRST], pending[_FIRST:]) if len(pending) > 2 * _FIRST else (pending, [])
        if batch:
            self._examine(batch)
        if rest and (likewise := self._likewise(batch, rest)):
            self.blames = [blame for blame in self._blames() if self._block(blame) not in rest] + likewise
            if confirm.prove(self._prober, self._journal, self.blames) and likewise[-1].fault.confirmed:
                return True
        while pending := self._suspects():
            self._examine(pending)
        self.blames = self._blames()
        return confirm.prove(self._prober, self._journal, self.blames)

    def _examine(self, blocks: list[str]) -> None:
        def words(look: ProbeResult) -> str:
            wrong = (f"{blame.fault.part} of {blame.fault.within} is wrong" for blame in look.blames(blocks))
            return "; ".join(wrong) or "its parts agree"

        asked = f"Inside {', '.join(blocks[:_FIRST])}" + (f" and {len(blocks) - _FIRST} more" * (len(blocks) > _FIRST))
        (look,) = self._prober.look([Question(asked=asked, blocks=blocks, doubtful=self.doubtful())], words)
        self.examined += blocks
        self._insides |= look.insides
        if (not self.whole or self.evidence.plan.closed_blocks().keys() & blocks) and look.evidence.replay.series:
            self.evidence = judging.merged(self.evidence, look.evidence, blocks)

    def _suspects(self) -> list[str]:
        """The blocks that diverge and have not been opened, down the model."""
        blocks = {point.name for point in self._plan.points if point.kind == "block"}
        return [name for name in self.doubtful() if name in blocks and name not in self.examined]

    def _blames(self) -> list[Blame]:
        return localise.blames(self.evidence, judging.observed(self.evidence), self._insides)

    def _block(self, blame: Blame) -> str | None:
        return judging.block_of(self._plan, blame.fault.within)

    def _places(self, blames: list[Blame]) -> list[tuple[str | None, str]]:
        return [(blame.fault.location, blame.fault.part) for blame in blames]

    def _likewise(self, batch: list[str], rest: list[str]) -> list[Blame]:
        """Where the blocks of `batch` are all wrong in the same way: that way, for each of `rest`."""
        known, findings = self._blames(), judging.observed(self.evidence)
        found = [[blame for blame in known if self._block(blame) == block] for block in batch]
        ways = [
            [
                (b.fault.part, [m.site.key.removeprefix(block) for m in b.interventions if m.positions is None])
                for b in blames
            ]
            for block, blames in zip(batch, found, strict=True)
        ]
        if not ways[0] or any(way != ways[0] for way in ways) or not all(sites for _, sites in ways[0]):
            return []
        first = {judging.block_of(self._plan, finding.location): finding for finding in reversed(findings)}
        moved = [_moved(blame, batch[0], block, first[block]) for block in rest for blame in found[0]]
        points = {point.name for point in self._plan.points if not point.tower}
        needed = {intervention.site.point for blame in moved for intervention in blame.interventions}
        return moved if needed <= points else []


def summary(plan: Plan, look: ProbeResult) -> str:
    findings = judging.observed(look.evidence)
    blocks = [plan.point_of(judging.block_of(plan, finding.location) or "") for finding in findings]
    layers = [block.layer for block in blocks if block and not block.tower and block.layer is not None]
    places = [f"layer{'s' * (len(set(layers)) > 1)} {spans(layers)}"] if layers else []
    others = [f.location or f.stage for f, block in zip(findings, blocks, strict=True) if not block or block.tower]
    places += [*dict.fromkeys(others)][:3]
    text = f"a difference at {', '.join(places)}" if places else "no difference"
    if look.evidence.crash is None:
        return text
    return (f"{text}, then " if places else "") + look.evidence.crash.exception.partition("\n")[0]


def _moved(blame: Blame, source: str, block: str, finding: Finding) -> Blame:
    def move(name: str | None) -> str:
        return block + name.removeprefix(source) if name and within(name, source) else block

    def move_site(site: Site) -> Site:
        return replace(site, point=move(site.point), module=move(site.module))

    note = f"Its block diverges too, and was mended in the same place as {source}, with no look inside."
    fault = blame.fault.seen_at(finding)
    fault = replace(fault, location=move(fault.location), within=move(fault.within), evidence=[note], inferred=True)
    interventions = [Intervention(site=move_site(old.site), partial=old.partial) for old in blame.interventions]
    return Blame(fault=fault, interventions=interventions)
