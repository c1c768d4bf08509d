"""Probes for the search over layers. Each runs the real engine and measures it against the reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from difftest.bisect import judging, localise
from difftest.bisect.engine import Engine, JobResult
from difftest.bisect.journal import Journal
from difftest.findings import Finding
from difftest.judge import Evidence, activations
from difftest.reference.replicas import with_replicas
from difftest.runner.engine_run import gather
from difftest.runner.extra import unused_modules
from difftest.runner.reference_client import ReferenceClient
from difftest.trace import records
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Series
from difftest.trace.submodules import Intervention, RecordSpec, SubmoduleTrace

_JOBS = "difftest.reference.submodules.jobs"
_MORE_INPUTS, _MORE_FOR_EXPERTS = 2, 16
"""How many inputs to measure besides those that a finding names. Telling experts apart takes many tokens."""


@dataclass(kw_only=True)
class ProbeResult:
    evidence: Evidence
    traces: dict[str, SubmoduleTrace] = field(default_factory=dict)
    """Diverging part -> the measurements of its sites."""

    def blames(self, blocks: Sequence[str]) -> list[localise.Blame]:
        return localise.blames(self.evidence, judging.value_findings(self.evidence, blocks), self.traces)


Describe = Callable[[ProbeResult], str]
"""A function that summarises a probe's result in one line, for the user."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """What one probe records, and on which inputs."""

    asked: str
    blocks: Sequence[str] = ()
    """The blocks to trace in detail. If empty, only the output of every block is recorded."""
    diverging: Sequence[str] = ()
    """Other blocks, and modules outside any block, that are known to diverge."""
    inputs: list[PlannedInput] | None = None
    """Inputs to use instead of the case's."""


class Prober:
    def __init__(self, reference: ReferenceClient, engine: Engine, journal: Journal, base_key: Any) -> None:
        # A probe records little, so it can trace parts that the disk budget excludes from a full run.
        self.plan, self.engine = replace(reference.plan, left_out=[]), engine
        self._reference, self._journal, self._base_key = reference, journal, base_key
        self._plans = 0
        self._plan_file = reference.plan_file
        if engine.parallel.data > 1:
            self.plan = with_replicas(self.plan, engine.parallel.data)
            self._plan_file = engine.folder / "plan-replicas.json"
            records.write(self._plan_file, self.plan)

    def ask(self, questions: Sequence[Question], describe: Describe) -> list[ProbeResult]:
        """Run the probes. The engine runs all before the reference measures any, so a GPU needs only one start."""
        keys = [[self._base_key, question] for question in questions]
        saved = [self._journal.load(key, ProbeResult) for key in keys]
        runs = [None if probed else self._run(question) for question, probed in zip(questions, saved, strict=True)]
        self.engine.release_gpu()
        results = []
        for question, key, probed, job in zip(questions, keys, saved, runs, strict=True):
            if job is not None:
                probed = self._measure(question, job)
            results.append(self._note(key, question.asked, probed, describe, resumed=job is None))
        return results

    def full_trace(self, describe: Describe) -> ProbeResult:
        key, asked = [self._base_key, "everything"], "Every module, as difftest run compares them"
        saved = self._journal.load(key, ProbeResult)
        probed = saved or ProbeResult(evidence=self.engine.full_trace())
        self._add_stress(probed.evidence)
        return self._note(key, asked, probed, describe, resumed=saved is not None)

    def _add_stress(self, evidence: Evidence) -> None:
        """Send the full trace's stress workload in all later probes, and measure those of its inputs that diverged."""
        if (stress := evidence.plan.stress) is None or stress.limits is None:
            return
        wrong = {finding.input for finding in judging.value_findings(evidence)}
        inputs = [replace(p, group=None) if p.name in wrong else p for p in evidence.plan.inputs]
        self.plan = replace(evidence.plan, inputs=inputs, left_out=[], stress=replace(stress, selected=[]))
        self._base_key, self._plan_file = [self._base_key, "stress"], self.engine.folder / "plan-stress.json"
        records.write(self._plan_file, self.plan)

    def logits(self, stages: list[list[Intervention]], starts: dict[str, int]) -> tuple[list[list[Series]], bool]:
        """Compare the engine's logits with the reference's, once for each list of interventions in `stages`.

        `starts` maps each input to its first wrong position. Also return whether the result came from the journal.
        """
        key = [self._base_key, stages, starts]
        if (saved := self._journal.load(key, list[list[Series]])) is not None:
            return saved, True
        values, inputs = self.engine.folder / "values.safetensors", [*starts]
        prefix_sources = [planned.repeats for planned in self.plan.inputs if planned.name in starts and planned.repeats]
        sites = [dataclasses.asdict(intervention.site) for stage in stages for intervention in stage]
        self.engine.release_gpu()
        self._call("values", self._plan_file, sites=sites, inputs=[*inputs, *prefix_sources], out=values)
        self.engine.trace_bytes += values.stat().st_size
        specs = [RecordSpec(logits=starts, interventions=stage, values=str(values)) for stage in stages]
        runs = [self.engine.run(spec, self._plan_file) for spec in specs]
        self.engine.release_gpu()
        jobs = [[job.capture.root, job.capture.job] for job in runs]
        measured = self._call("logits", self._plan_file, jobs=jobs, inputs=inputs)
        for job in runs:
            self.engine.delete_capture(job)
        self._journal.save(key, measured)
        return records.build(list[list[Series]], measured), False

    def _note(self, key: Any, asked: str, probed: ProbeResult, describe: Describe, *, resumed: bool) -> ProbeResult:
        crash = probed.evidence.crash
        if not resumed and (crash is None or crash.kind == "raised"):  # a full disk or a kill may not recur
            self._journal.save(key, probed)
        probed.evidence.tolerance = self._reference.case.tolerance
        self._journal.announce(asked, describe(probed), resumed=resumed)
        return probed

    def _run(self, question: Question) -> JobResult:
        plan_file = self._plan_file
        if question.inputs is not None or self._reference.plan.left_out:
            self._plans += 1
            plan_file = self.engine.folder / f"plan-{self._plans}.json"
            plan = self.plan if question.inputs is None else replace(self.plan, inputs=question.inputs, paths=[])
            records.write(plan_file, plan)
        return self.engine.run(_record_spec(self.plan, question.blocks, question.diverging), plan_file)

    def _measure(self, question: Question, job: JobResult) -> ProbeResult:
        evidence = replace(gather(self._reference, job.capture, job.crash, job.plan_file), version=self.engine.version)
        evidence.unused = unused_modules.find(self._reference, evidence, job.capture, job.plan_file)
        probed = ProbeResult(evidence=evidence)
        findings = judging.value_findings(replace(evidence, tolerance=None), question.blocks) if question.blocks else []
        for finding in findings:
            point = self.plan.point_of(finding.location or "")
            if point and point.kind == "part" and not point.tower and point.name not in probed.traces:
                inputs = _best_inputs(evidence, point.name, [f for f in findings if f.location == point.name])
                where = {"root": job.capture.root, "job": job.capture.job, "released": evidence.misaligned}
                measured = self._call("inside", job.plan_file, part=point.name, inputs=inputs, **where)
                probed.traces[point.name] = records.build(SubmoduleTrace, measured)
        self.engine.delete_capture(job)
        return probed

    def _call(self, job: str, plan_file: Any, /, **arguments: Any) -> Any:
        return self._reference.call(f"{_JOBS}:{job}", folder=self._reference.scratch, plan=plan_file, **arguments)


def _best_inputs(evidence: Evidence, part: str, findings: list[Finding]) -> list[str]:
    """Choose the inputs to measure `part` on, preferring long ones that diverge. Each costs a few reference passes."""
    wrong = {i.series.input for i in activations.scored(evidence) if i.series.point == part and i.score.share > 1}
    measured = [planned for planned in evidence.plan.inputs if not planned.group]
    ranked = sorted(measured, key=lambda planned: (planned.name not in wrong, -len(planned.all_ids)))
    more = _MORE_FOR_EXPERTS if any(routing.point == part for routing in evidence.replay.routings) else _MORE_INPUTS
    return [*(finding.input for finding in findings if finding.input), *(planned.name for planned in ranked[:more])]


def _record_spec(plan: Plan, blocks: Sequence[str], diverging: Sequence[str]) -> RecordSpec:
    outer = [point.name for point in plan.points if point.block is None]
    if not blocks:
        return RecordSpec(points=outer, compact=True, sampled=True)
    # The replay identifies a tensor's convention by how well it fits, so it needs the engine's values at every earlier
    # fault. Before the first fault, the reference running alone is close enough.
    last = max(map(outer.index, blocks))
    opened = [name for name in outer[: last + 1] if name in blocks or name in diverging]
    span = outer[max(0, outer.index(opened[0]) - 1) : last + 1]
    inside = [point for point in plan.points if point.block in blocks and not point.tower]
    return RecordSpec(
        points=[*span, *(point.name for point in plan.points if point.block in opened)],
        caches=sorted({part.layer for part in inside if part.layer is not None}),
        inside=[part.name for part in inside],
    )
