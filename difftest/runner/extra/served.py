"""`--served`: run the engine with its own defaults and no hooks, then force its tokens through the main run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from difftest.case.command.overridden import needs_graphs
from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.judge import Evidence
from difftest.runner.extra.base import ExtraRun
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import StartedEngine
from difftest.trace import records
from difftest.trace.capture import Capture, Launch
from difftest.trace.replay import Agreement, Replay, Served


class ServedRun(ExtraRun):
    _served: Served | None = None
    _observed: Capture | None = None
    """The main engine's capture of the same tokens."""

    def before(self, launch: Launch) -> Launch:
        self._plan_file = self.folder / "served.json"
        if self.reference.plan.reference:
            # The main run of a command leaves these out, since hooks need eager mode.
            graphs = {name: value for name, value in self.setup.args.items() if needs_graphs(name, value)}
            with self.start(replace(launch, served=True, args=launch.args | graphs), "served") as engine:
                ask = partial(engine.call, "serve")
                self._served = generated(lambda requests: ask(requests=requests), self.reference, self._plan_file)
            self._served.failure = engine.crash.exception if engine.crash else self._served.failure
            if (crash := engine.crash) is not None and crash.kind != "could-not-test":
                # Baselines of format 1 record every exception of a served run under the type "As".
                name = "As" if crash.kind == "raised" else crash.exception_type
                self._served.crash = replace(crash, exception=f"As served: {crash.exception}", exception_type=name)
        return launch

    def during(self, engine: StartedEngine) -> None:
        if self._served and not self._served.failure:
            self._observed = engine.capture(self._plan_file, "served")

    def after(self, evidence: Evidence, capture: Capture) -> None:
        served, crash = self._served, evidence.crash
        if served is None:
            reason = "The served run was not compared: it needs transformers for the rounding baseline."
            evidence.replay.gaps.append(Gap(stage=Stage.LOGITS, reason=reason))
            return
        if crash is not None and crash.cause == "unreadable" and not served.failure:
            evidence.crash, evidence.unreadable, evidence.replay, self._observed = None, crash.exception, Replay(), None
        if not evidence.capture_crashed:
            compare(served, self.reference, self._plan_file, self._observed)
            evidence.served, evidence.crash = served, evidence.crash or served.crash


def generated(ask: Callable[[list[dict[str, Any]]], Any], reference: ReferenceClient, plan_file: Path) -> Served:
    """Have `ask` generate freely, and write a plan to `plan_file` that forces the same tokens in another run."""
    plan = reference.plan
    inputs = [planned for planned in plan.inputs if not (planned.media or planned.derived or planned.prefill_of)]
    inputs = [planned for planned in inputs if planned.effort == "quick"]  # only these get end-to-end figures
    requests = [dict[str, object](ids=planned.ids, steps=len(planned.decode_ids or ()) + 1) for planned in inputs]
    for request, planned in zip(requests, inputs, strict=True):
        request |= {"adapter": planned.adapter} if planned.adapter else {}
    answer = ask(requests) if requests else None
    if answer is None:
        return Served(failure="there is no text input.")
    served, repeated = Served(differs=answer["differs"]), []
    for planned, (tokens, log_probabilities) in zip(inputs, answer["results"], strict=True):
        served.log_probabilities[planned.name] = log_probabilities
        # The last token is forced too, because a row's log-probability is that of the token after it.
        room = (plan.max_positions or 1 << 30) - len(planned.ids) - 2
        repeated.append(replace(planned, prompt=None, messages=None, decode_ids=tokens[:room], round=0))
        del log_probabilities[len(repeated[-1].all_ids) - 1 :]
    records.write(plan_file, replace(plan, inputs=repeated, points=[], cache_shapes={}))
    return served


def compare(served: Served, reference: ReferenceClient, plan_file: Path, observed: Capture | None) -> None:
    """Compare the served run with the observed run of the same tokens, or with the reference if there is none."""
    if served.failure:
        return
    served.observed = observed is not None
    try:
        if observed is not None:
            served.agreements = reference.replay(observed, (), plan_file).agreements
        else:
            found = reference.call("run_alone", folder=reference.scratch, plan=plan_file)
            served.agreements = records.build(list[Agreement], found)
    except CouldNotTest as error:
        served.failure = str(error)
