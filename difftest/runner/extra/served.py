"""Run an engine as its users do, and have the tokens that it chose checked."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import StartedEngine
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.replay import Agreement, Served


def ask(engine: StartedEngine, reference: ReferenceClient, plan_file: Path) -> Served:
    """Nothing is forced, so the engine picks the tokens. Writes the plan that feeds the same ones to another run."""
    plan = reference.plan
    inputs = [planned for planned in plan.inputs if not (planned.media or planned.derived or planned.prefill_of)]
    requests = [{"ids": planned.ids, "steps": len(planned.decode_ids or ()) + 1} for planned in inputs]
    answer = engine.call("serve", requests=requests) if requests else None
    if answer is None:
        return Served(failure=engine.crash.exception if engine.crash else "there is no text input.")
    served, repeated = Served(differs=answer["differs"]), []
    for planned, (tokens, log_probabilities) in zip(inputs, answer["results"], strict=True):
        served.log_probabilities[planned.name] = log_probabilities
        # The last token is fed too, so that the row before it has a token to give a probability to.
        room = (plan.max_positions or 1 << 30) - len(planned.ids) - 2
        repeated.append(replace(planned, prompt=None, messages=None, decode_ids=tokens[:room], round=0))
        del log_probabilities[len(repeated[-1].all_ids) - 1 :]
    records.write(plan_file, replace(plan, inputs=repeated, points=[], cache_shapes={}))
    return served


def hold_against(served: Served, reference: ReferenceClient, plan_file: Path, observed: Capture | None) -> None:
    """Against the observed run of the same tokens or, where there is none, against the reference."""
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
