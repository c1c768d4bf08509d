"""The questions that the search over layers puts to the real engine and the reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from difftest.bisect import judging, localise
from difftest.bisect.engine import Engine, Ran
from difftest.bisect.journal import Journal
from difftest.findings import Finding
from difftest.judge import Evidence, activations
from difftest.runner.engine_run import gather
from difftest.runner.reference_client import ReferenceClient
from difftest.trace import records
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Series
from difftest.trace.submodules import Intervention, RecordSpec, SubmoduleTrace

_JOBS = "difftest.reference.submodules.jobs"
_MORE_INPUTS, _MORE_FOR_EXPERTS = 2, 16
"""Beyond those that a finding names. Telling one expert from another takes many tokens."""


@dataclass(kw_only=True)
class ProbeResult:
    evidence: Evidence
    insides: dict[str, SubmoduleTrace] = field(default_factory=dict)
    """For each part that diverges."""

    def blames(self, blocks: Sequence[str]) -> list[localise.Blame]:
        return localise.blames(self.evidence, judging.observed(self.evidence, blocks), self.insides)


Describe = Callable[[ProbeResult], str]
"""A function that summarises a probe's result in one line, for the user."""


@dataclass(frozen=True, kw_only=True)
class Question:
    asked: str
    blocks: Sequence[str] = ()
    """Look inside these. With none, look at the boundaries of all."""
    doubtful: Sequence[str] = ()
    """The blocks, and the modules outside them, that may be wrong too."""
    inputs: list[PlannedInput] | None = None
    """In place of the case's."""


class Prober:
    def __init__(self, reference: ReferenceClient, engine: Engine, journal: Journal, circumstances: Any) -> None:
        # Each question captures little, so it may look into a layer that a whole run has no room for.
        self.plan, self.engine = replace(reference.plan, left_out=[]), engine
        self._reference, self._journal, self._circumstances = reference, journal, circumstances
        self._plans = 0

    def look(self, questions: Sequence[Question], words: Describe) -> list[ProbeResult]:
        """The engine runs them all before the reference measures any, which on a GPU takes one start."""
        keys = [[self._circumstances, question] for question in questions]
        recalled = [self._journal.recall(key, ProbeResult) for key in keys]
        runs = [None if look else self._run(question) for question, look in zip(questions, recalled, strict=True)]
        self.engine.release_gpu()
        looks = []
        for question, key, look, ran in zip(questions, keys, recalled, runs, strict=True):
            if ran is not None:
                look = self._measure(question, ran)
            looks.append(self._note(key, question.asked, look, words, resumed=ran is None))
        return looks

    def everything(self, words: Describe) -> ProbeResult:
        key, asked = [self._circumstances, "everything"], "Every module, as difftest run compares them"
        recalled = self._journal.recall(key, ProbeResult)
        look = recalled or ProbeResult(evidence=self.engine.as_run_does())
        return self._note(key, asked, look, words, resumed=recalled is not None)

    def logits(self, stages: list[list[Intervention]], starts: dict[str, int]) -> tuple[list[list[Series]], bool]:
        """With each set of mends: the engine's logits against the reference's. Also says if they were recalled."""
        key = [self._circumstances, stages, starts]
        if (recalled := self._journal.recall(key, list[list[Series]])) is not None:
            return recalled, True
        values, inputs = self.engine.folder / "values.safetensors", [*starts]
        prefix_sources = [planned.repeats for planned in self.plan.inputs if planned.name in starts and planned.repeats]
        sites = [dataclasses.asdict(intervention.site) for stage in stages for intervention in stage]
        self.engine.release_gpu()
        self._call("values", self._reference.plan_file, sites=sites, inputs=[*inputs, *prefix_sources], out=values)
        self.engine.trace_bytes += values.stat().st_size
        runs = [self.engine.run(RecordSpec(logits=starts, interventions=stage, values=str(values))) for stage in stages]
        self.engine.release_gpu()
        jobs = [[ran.capture.root, ran.capture.job] for ran in runs]
        measured = self._call("logits", self._reference.plan_file, jobs=jobs, inputs=inputs)
        for ran in runs:
            self.engine.forget(ran)
        self._journal.keep(key, measured)
        return records.build(list[list[Series]], measured), False

    def _note(self, key: Any, asked: str, look: ProbeResult, words: Describe, *, resumed: bool) -> ProbeResult:
        crash = look.evidence.crash
        if not resumed and (crash is None or crash.kind == "raised"):  # a full disk or a kill need not happen again
            self._journal.keep(key, look)
        look.evidence.tolerance = self._reference.case.tolerance
        self._journal.tell(asked, words(look), resumed=resumed)
        return look

    def _run(self, question: Question) -> Ran:
        plan_file = None
        if question.inputs is not None or self._reference.plan.left_out:
            self._plans += 1
            plan_file = self.engine.folder / f"plan-{self._plans}.json"
            own = self.plan if question.inputs is None else replace(self.plan, inputs=question.inputs, paths=[])
            records.write(plan_file, own)
        return self.engine.run(_watch(self.plan, question.blocks, question.doubtful), plan_file)

    def _measure(self, question: Question, ran: Ran) -> ProbeResult:
        evidence = replace(gather(self._reference, ran.capture, ran.crash, ran.plan_file), version=self.engine.version)
        look = ProbeResult(evidence=evidence)
        findings = judging.observed(replace(evidence, tolerance=None), question.blocks) if question.blocks else []
        for finding in findings:
            point = self.plan.point_of(finding.location or "")
            if point and point.kind == "part" and not point.tower and point.name not in look.insides:
                inputs = _telling_inputs(evidence, point.name, [f for f in findings if f.location == point.name])
                where = {"root": ran.capture.root, "job": ran.capture.job, "released": evidence.misaligned}
                measured = self._call("inside", ran.plan_file, part=point.name, inputs=inputs, **where)
                look.insides[point.name] = records.build(SubmoduleTrace, measured)
        self.engine.forget(ran)
        return look

    def _call(self, job: str, plan_file: Any, /, **arguments: Any) -> Any:
        return self._reference.call(f"{_JOBS}:{job}", folder=self._reference.scratch, plan=plan_file, **arguments)


def _telling_inputs(evidence: Evidence, part: str, findings: list[Finding]) -> list[str]:
    """Each costs the reference a few passes. The longest on which the part diverges show the most."""
    wrong = {i.series.input for i in activations.scored(evidence) if i.series.point == part and i.score.share > 1}
    ranked = sorted(evidence.plan.inputs, key=lambda planned: (planned.name not in wrong, -len(planned.all_ids)))
    more = _MORE_FOR_EXPERTS if any(routing.point == part for routing in evidence.replay.routings) else _MORE_INPUTS
    return [*(finding.input for finding in findings if finding.input), *(planned.name for planned in ranked[:more])]


def _watch(plan: Plan, blocks: Sequence[str], doubtful: Sequence[str]) -> RecordSpec:
    outer = [point.name for point in plan.points if point.block is None]
    if not blocks:
        return RecordSpec(points=outer, compact=True, sampled=True)
    # The replay tells what an engine's tensor means by how well it fits, so it must keep in step with the engine
    # through every earlier fault. Before the first, the reference running alone is close enough.
    last = max(map(outer.index, blocks))
    opened = [name for name in outer[: last + 1] if name in blocks or name in doubtful]
    stretch = outer[max(0, outer.index(opened[0]) - 1) : last + 1]
    inside = [point for point in plan.points if point.block in blocks and not point.tower]
    return RecordSpec(
        points=[*stretch, *(point.name for point in plan.points if point.block in opened)],
        caches=sorted({part.layer for part in inside if part.layer is not None}),
        inside=[part.name for part in inside],
    )
