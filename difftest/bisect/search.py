"""Run one search on a case in one dtype."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from difftest.bisect import annotate, arguments, judging, releases, repro, runs
from difftest.bisect.answer import Answer, Details
from difftest.bisect.engine import Engine
from difftest.bisect.journal import Journal, base_key
from difftest.bisect.layers import LayerSearch
from difftest.bisect.probes import Prober
from difftest.bisect.shrink import shrink
from difftest.case import Case, Setup
from difftest.environments import devices
from difftest.errors import CouldNotTest
from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.runner import Runner
from difftest.runner.reference_client import ReferenceClient


class Search:
    def __init__(self, runner: Runner, case: Case, dtype: str | None, journal: Journal) -> None:
        self._runner, self._dtype, self._journal = runner, dtype, journal
        self._case = case.model_copy(update={"expect": ()})

    def over_layers(self, setup: Setup) -> Answer:
        return self._narrow(setup, Details(over="layers"))

    def over_arguments(self, good: Setup, bad: Setup) -> Answer:
        if (reference := self._reference(bad)) is None:
            return self._as_run(bad, Details(over="args"))
        smallest, found = arguments.search(runs.Runs(self._runner.resources, reference, self._journal), good, bad)
        return self._narrow(smallest, Details(over="args", arguments=found))

    def over_releases(self, setup: Setup, good: str, bad: str) -> Answer:
        if (reference := self._reference(releases.at(setup, bad))) is None:
            return self._as_run(releases.at(setup, bad), Details(over="versions"))
        history = runs.Runs(self._runner.resources, reference, self._journal)
        first, found = releases.search(history, setup, good, bad, self._runner.resources.log("uv", "releases"))
        return self._narrow(first, Details(over="versions", releases=found))

    def _reference(self, setup: Setup) -> ReferenceClient | None:
        """Return the prepared reference, or None if the engine cannot be started. `difftest run` then reports why."""
        gpus, case = devices.gpu_count(setup.env), self._case
        if gpus < max(case.requires.gpus, self._runner.options.require_gpu) or 0 < gpus < case.gpus_needed(setup):
            return None
        try:
            self._runner.resources.warm_up(case.reference)
            self._runner.resources.warm_up(setup)
            return self._runner.reference(case, self._dtype)
        except CouldNotTest:
            return None

    def _narrow(self, setup: Setup, details: Details) -> Answer:
        """Search over layers, shrink the input, and build the reproduction."""
        reference, case = self._reference(setup), self._case
        if reference is None or reference.plan.reference is None:
            return self._as_run(setup, details)
        with closing(Engine(self._runner.resources, reference, setup)) as engine:
            known = base_key(case, reference.dtype, setup, reference.checkpoint)
            prober = Prober(reference, engine, self._journal, known)
            search = LayerSearch(prober, self._journal)
            # A tolerance needs every position's logits, and another loader needs comparing with the default one.
            search.run(full=case.tolerance is not None or engine.other_loader)
            details.starts, details.trace_bytes = engine.starts, engine.trace_bytes
            result = _result(search, reference, setup, str(engine.log))
            self._runner.resources.describe(setup, result)
            first = result.first_divergence
            # Token ids would bypass the processor that is at fault.
            if search.blames and first is not None and first.stage is not Stage.PROCESSOR:
                details.shrunk = shrink(prober, search.blames[0], search.diverging())
        if self._runner.options.require_gpu and result.device == "cpu" and result.verdict is Verdict.MATCH:
            result.verdict, result.reason = Verdict.ERROR, "--require-gpu is set, and the engine ran on the CPU."
        if first is not None and first.stage is Stage.OUTPUT:
            details.notes.append("The fault comes after the logits, so there is no layer to narrow it down to.")
        details.faults = [blame.fault for blame in search.blames]
        answer = Answer(result=_case_result(reference, result), details=details)
        if result.first_divergence is not None:
            smallest = self._smallest(setup, result, details)
            answer.case = smallest.model_copy(update={"engines": (setup,)})
            answer.repro = repro.content(smallest, answer.result.dtype, setup)
        return answer

    def _smallest(self, setup: Setup, result: EngineResult, details: Details) -> Case:
        """Return the smallest case that reproduces the first fault under `difftest run`, each in a new engine."""
        if not details.faults or (result.first_divergence and result.first_divergence.stage is Stage.PROCESSOR):
            return self._case
        for case in repro.candidates(self._case, details.shrunk):
            (again,) = self._run(case, setup).engines
            details.reproduced = details.faults[0].within in {
                f.location for f in again.findings if judging.is_value_finding(f)
            }
            inputs = "the shrunk input" if case.inputs != self._case.inputs else "the case's inputs"
            self._journal.announce(f"difftest run on {inputs}, paths: [{', '.join(case.paths)}]", runs.describe(again))
            if details.reproduced:
                break
        if case.inputs == self._case.inputs:
            details.shrunk = None
            details.notes.append("No shorter text input showed the fault, so repro.yaml has the case's inputs.")
        return case

    def _as_run(self, setup: Setup, details: Details) -> Answer:
        """Return the plain result of `difftest run`, for when nothing can be narrowed down."""
        result = self._run(self._case, setup)
        self._journal.announce("difftest run", runs.describe(result.engines[0]))
        if result.engines[0].first_divergence is None:
            return Answer(result=result, details=details)
        details.notes.append("Without a replay in transformers, bisect cannot narrow down what difftest run finds.")
        case = self._case.model_copy(update={"engines": (setup,)})
        return Answer(result=result, details=details, repro=repro.content(case, result.dtype, setup), case=case)

    def _run(self, case: Case, setup: Setup) -> CaseResult:
        return self._runner.run(case.model_copy(update={"engines": (setup,)}), self._dtype)


def _result(search: LayerSearch, reference: ReferenceClient, setup: Setup, log: str) -> EngineResult:
    evidence = search.evidence
    if not search.full:  # figures from a few rows of logits could be mistaken for figures over all rows
        evidence = replace(evidence, replay=replace(evidence.replay, agreements=[]))
    result = replace(judging.judge(evidence, setup.name, setup.engine), log=log)
    result.coverage = {Stage.CHECKPOINT: reference.checked} | result.coverage
    result.gaps = [*reference.gaps, *result.gaps]
    annotate.add_faults(result, reference.plan, search.blames)
    if not search.full:
        annotate.merge_skipped_gaps(result, reference.plan, search.examined)
    return result


def _case_result(reference: ReferenceClient, engine: EngineResult) -> CaseResult:
    case = reference.case
    return CaseResult(
        id=reference.id,
        name=case.name,
        model=case.model_name,
        dtype=reference.dtype,
        reference=reference.plan.reference,
        revision=reference.revision,
        tolerance=case.tolerance.model_dump(exclude_none=True) if case.tolerance else None,
        engines=[engine],
    )
