"""The output stage: after its capture, send the main engine free-running requests, and check what comes back."""

from __future__ import annotations

import math
from dataclasses import replace

from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.judge import Evidence
from difftest.runner.extra.base import ExtraRun
from difftest.runner.started_engine import StartedEngine, with_context
from difftest.trace import records, sampling
from difftest.trace.capture import Capture, Launch
from difftest.trace.plan import CONTEXT_MARGIN
from difftest.trace.sampling import OutputPlan, OutputRequest, Outputs, Sampling

_JOBS = "difftest.reference.output.jobs"
_SMALL_BYTES = 50 << 20
"""Up to this size, a checkpoint is cheap enough to be sent long prompts at the standard effort."""
_QUICK = 'Sampling, stopping and text are checked from effort "standard", or for inputs that give "sampling".'


class OutputRun(ExtraRun):
    captures = 0
    _plan: OutputPlan | None = None

    def before(self, launch: Launch) -> Launch:
        reference, given = self.reference, self._given()
        self._outputs = Outputs(untested=[request.name for request in given])
        if reference.plan.task == "transcribe":
            self._gap(
                "Sampling, stopping and text are checked on requests of text alone, which this model does not take."
            )
            return launch
        if reference.plan.pooling is not None:
            return launch
        if reference.plan.effort == "quick":
            self._gap(_QUICK)
            if not given and launch.speculation is None:
                return launch
        launch = self._with_room(launch, given)
        self._plan_file = self.folder / "output-plan.json"
        context = self.setup.argument("context_length") or launch.max_length
        options = {"context": context, "chunk": launch.chunk, "small": reference.size_on_disk() < _SMALL_BYTES}
        options["draft_tokens"] = launch.speculation.tokens if launch.speculation else 0
        reference.call(
            f"{_JOBS}:plan", folder=reference.scratch, out=self._plan_file, batch=launch.max_batch, **options
        )
        self._plan = plan = records.read(self._plan_file, OutputPlan)
        last = max((request.round for request in plan.requests), default=-1)
        taken = {request.name for request in given}
        plan.requests = [request for request in plan.requests if request.name not in taken]
        plan.requests += [replace(request, round=last + 1) for request in given]
        self._outputs.gaps += plan.gaps
        records.write(self._plan_file, plan)
        return launch

    def during(self, engine: StartedEngine) -> None:
        if self._plan is not None and engine.crash is None:
            self.proves_dtype = True
            engine.renew_timeout()
            if reason := engine.call("sample", plan=self._plan_file, env=sorted(self.setup.env)):
                self._gap(reason)
            if (crash := engine.crash) is not None and crash.cause == "unreadable":
                self._gap(crash.exception)
                engine.crash = None
            elif crash is not None:
                engine.crash = replace(crash, during="output", phase=None, input=None, position=None)

    def after(self, evidence: Evidence, capture: Capture) -> None:
        outputs, folder = self._outputs, capture.root / sampling.FOLDER
        evidence.outputs = outputs
        if self._plan is None or not (folder / sampling.GENERATED).exists():
            return
        evidence.greedy_requests = [r.name for r in self._plan.requests if r.sampling.temperature == 0]
        try:
            configured = bool(self.setup.args or self.setup.env)
            self.reference.call(f"{_JOBS}:compare", folder=self.reference.scratch, output=folder, configured=configured)
        except CouldNotTest as error:
            outputs.failure = str(error)
            return
        replies = records.read(folder / sampling.GENERATED, sampling.Generated).replies
        done = {name for name, reply in replies.items() if reply.state not in ("running", "refused")}
        found = records.read(folder / "outputs.json", Outputs)
        untested = [name for name in outputs.untested if name not in done]
        evidence.outputs = replace(found, gaps=[*outputs.gaps, *found.gaps], untested=untested)

    def _gap(self, reason: str) -> None:
        self._outputs.gaps.append(Gap(stage=Stage.OUTPUT, reason=reason))

    def _given(self) -> list[OutputRequest]:
        """Return two requests for each input that gives `sampling`: one for the whole reply, and one for a stream."""
        planned = {item.name: item for item in self.reference.plan.inputs}
        requests = []
        for given in self.reference.case.inputs or ():
            if given.sampling is not None and given.logprobs is None and given.name in planned:
                parameters = records.build(Sampling, given.sampling.model_dump(mode="json"))
                whole = OutputRequest(name=given.name, ids=planned[given.name].ids, sampling=parameters, effort="quick")
                requests += [whole, replace(whole, name=f"{given.name} (streamed)", stream="delta")]
        return requests

    def _with_room(self, launch: Launch, given: list[OutputRequest]) -> Launch:
        """Lengthen the engine's context for the case's requests, and cut `max_tokens` to what the model takes."""
        limit = self.reference.plan.max_positions or math.inf
        for request in given:
            most = max(1, int(min(request.sampling.max_tokens, limit - len(request.ids) - CONTEXT_MARGIN)))
            if most < request.sampling.max_tokens:
                self._gap(f'Input "{request.name}" was cut to max_tokens = {most}, to fit the model\'s context.')
                request.sampling.max_tokens, request.sampling.min_tokens = most, min(most, request.sampling.min_tokens)
        needed = int(min(limit, max((len(r.ids) + r.sampling.max_tokens + CONTEXT_MARGIN for r in given), default=0)))
        return with_context(launch, needed)
