"""The search over layers: compare block outputs, trace each block that diverges, then confirm the faults.

The replay gives each block the engine's input, so one pass judges every block independently, whether the error grows
or fades with depth. That pass only selects suspects: the reported faults come from tracing those blocks. A match is
reported only after a full trace, because the residual sum can hide a small fault in one part.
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
from difftest.trace.submodules import Intervention, SubmoduleTrace, spans

_BATCH = 3
"""The number of blocks traced first when many diverge. The same fault in every layer is common, and can be inferred."""


class LayerSearch:
    """One search over layers. After `run`, the attributes hold its results."""

    evidence: Evidence

    def __init__(self, prober: Prober, journal: Journal) -> None:
        self.blames: list[Blame] = []
        self.examined: list[str] = []
        self.full = False
        """Whether every part of every block was compared."""
        self._prober, self._journal, self._plan = prober, journal, prober.plan
        self._traces: dict[str, SubmoduleTrace] = {}

    def run(self, *, full: bool) -> None:
        self._survey(full=full)
        accounted_for = self._narrow()
        if not accounted_for and not self.full:
            self._survey(full=True)
            if self._suspects() or [b.place for b in self._blames()] != [b.place for b in self.blames]:
                self._narrow()

    def diverging(self) -> list[str]:
        """Return the diverging blocks, and the diverging modules outside any block."""
        outer = [point for point in self._plan.points if point.block is None]
        places = {finding.location or "" for finding in judging.value_findings(self.evidence)}
        first_block = next((point for point in outer if point.kind == "block" and not point.tower), None)
        return [
            point.name
            for point in outer
            if any(within(place, point.name) for place in places)
            or (point is first_block and self._plan.embedding in places)
        ]

    def _survey(self, *, full: bool) -> None:
        """Compare the block outputs, or every point if `full` is set."""
        boundaries, describe = Question(asked="Block boundaries"), partial(summary, self._plan)
        probed = self._prober.full_trace(describe) if full else self._prober.ask([boundaries], describe)[0]
        self.evidence, self.full = probed.evidence, full
        # Under a disk budget, even a full trace leaves out the parts of some blocks.
        closed = [*self.evidence.plan.left_out_parts()] if self.evidence.replay.series else []
        for start in range(0, len(closed), _BATCH):
            self._examine(closed[start : start + _BATCH])

    def _narrow(self) -> bool:
        """Trace the suspect blocks and confirm their faults. Return whether those faults explain the logits' error."""
        pending = self._suspects()
        batch, rest = (pending[:_BATCH], pending[_BATCH:]) if len(pending) > 2 * _BATCH else (pending, [])
        if batch:
            self._examine(batch)
        if rest and (inferred := self._infer(batch, rest)):
            self.blames = [blame for blame in self._blames() if self._block(blame) not in rest] + inferred
            if confirm.confirm_all(self._prober, self._journal, self.blames) and inferred[-1].fault.confirmed:
                return True
        while pending := self._suspects():
            self._examine(pending)
        self.blames = self._blames()
        return confirm.confirm_all(self._prober, self._journal, self.blames)

    def _examine(self, blocks: list[str]) -> None:
        """Trace the parts and sites of `blocks`, and merge the result into `evidence`."""

        def describe(probed: ProbeResult) -> str:
            wrong = (f"{blame.fault.part} of {blame.fault.within} is wrong" for blame in probed.blames(blocks))
            return "; ".join(wrong) or "its parts agree"

        asked = f"Inside {', '.join(blocks[:_BATCH])}" + (f" and {len(blocks) - _BATCH} more" * (len(blocks) > _BATCH))
        (probed,) = self._prober.ask([Question(asked=asked, blocks=blocks, diverging=self.diverging())], describe)
        self.examined += blocks
        self._traces |= probed.traces
        if (not self.full or self.evidence.plan.left_out_parts().keys() & blocks) and probed.evidence.replay.series:
            self.evidence = judging.merged(self.evidence, probed.evidence, blocks)

    def _suspects(self) -> list[str]:
        """Return the diverging blocks that have not been traced yet, in model order."""
        blocks = {point.name for point in self._plan.points if point.kind == "block"}
        return [name for name in self.diverging() if name in blocks and name not in self.examined]

    def _blames(self) -> list[Blame]:
        return localise.blames(self.evidence, judging.value_findings(self.evidence), self._traces)

    def _block(self, blame: Blame) -> str | None:
        return judging.block_of(self._plan, blame.fault.within)

    def _infer(self, batch: list[str], rest: list[str]) -> list[Blame]:
        """If all blocks of `batch` have the same faults, return copies of them for each block of `rest`."""
        known, findings = self._blames(), judging.value_findings(self.evidence)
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


def summary(plan: Plan, probed: ProbeResult) -> str:
    """Describe in one line where a probe found differences, and any crash."""
    findings = judging.value_findings(probed.evidence)
    blocks = [plan.point_of(judging.block_of(plan, finding.location) or "") for finding in findings]
    layers = [block.layer for block in blocks if block and not block.tower and block.layer is not None]
    places = [f"layer{'s' * (len(set(layers)) > 1)} {spans(layers)}"] if layers else []
    others = [f.location or f.stage for f, block in zip(findings, blocks, strict=True) if not block or block.tower]
    places += [*dict.fromkeys(others)][:3]
    places += ["the output"] if probed.evidence.outputs and probed.evidence.outputs.wrong else []
    text = f"a difference at {', '.join(places)}" if places else "no difference"
    if probed.evidence.crash is None:
        return text
    return (f"{text}, then " if places else "") + probed.evidence.crash.exception.partition("\n")[0]


def _moved(blame: Blame, source: str, block: str, finding: Finding) -> Blame:
    """Return an inferred copy of `blame`, moved from the block `source` to `block`, whose finding is `finding`."""

    def move(name: str | None) -> str:
        return block + name.removeprefix(source) if name and within(name, source) else block

    note = f"Inferred from {source}: this block diverges too, and got the same replacement without being traced."
    fault = blame.fault.seen_at(finding)
    fault = replace(fault, location=move(fault.location), within=move(fault.within), evidence=[note], inferred=True)
    interventions = [
        Intervention(site=replace(i.site, point=move(i.site.point), module=move(i.site.module)), partial=i.partial)
        for i in blame.interventions
    ]
    return Blame(fault=fault, interventions=interventions)
