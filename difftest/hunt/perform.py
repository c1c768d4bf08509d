"""Do one unit of a hunt's work. This is what runs on a thread here, or as a task on Ray."""

from __future__ import annotations

import time
from typing import Any

from difftest.errors import CouldNotTest
from difftest.findings import Verdict
from difftest.hunt import defaults, triage
from difftest.hunt.comparison import Base
from difftest.hunt.ledger import Bug
from difftest.hunt.pair import UNCHANGED, Pair
from difftest.hunt.search import Search
from difftest.hunt.trials import ON_ONE_CORE, Requests, Trials
from difftest.hunt.work import HuntStage, Outcome, Work
from difftest.runner import Runner
from difftest.trace.hunt import Sample

_TURN_SECONDS = 45
"""How long one type may go on before the others get their turn."""


def perform(work: Work, runner: Runner) -> Outcome:
    outcome = Outcome()
    if work.is_late:
        return outcome
    with Trials(runner.resources, work.model_type, work.seed) as trials:
        pairs = [Pair(row.model_copy(deep=True), trials, work, outcome) for row in work.rows]
        for bug in (bug for bug in work.bugs if bug.id in work.cases and not work.is_late):
            if (remains := _remains(bug, work, trials)) is not None:
                outcome.rechecked[bug.id] = remains
        if work.stage is HuntStage.DEFAULTS:
            for pair in (pair for pair in pairs if not work.is_late):
                _explore(pair)
        else:
            _vary(pairs, work)
    return outcome


def _explore(pair: Pair) -> None:
    try:
        defaults.explore(pair)
    except CouldNotTest as error:
        pair.row.verdict, pair.row.reason = Verdict.ERROR, triage.LOCAL_PATH.sub("", str(error))
    pair.row.stage = HuntStage.UNREAD_KEYS if pair.row.is_judged else len(HuntStage)
    pair.outcome.rows.append(pair.row)


def _vary(pairs: list[Pair], work: Work) -> None:
    """Try a stage's variations. The engines take each one in turn, so that its checkpoint is built once."""
    queue = []
    for pair in pairs:
        sample = pair.sample(UNCHANGED)
        search = Search(pair, pair.trials.variations(sample) if isinstance(sample, Sample) else [])
        queue += [(variation, search) for variation in search.due(work.stage)]
        pair.outcome.rows.append(pair.row)
    end = min(work.deadline, time.time() + _TURN_SECONDS)
    for variation, search in sorted(queue, key=lambda item: item[0].name):
        if time.time() >= end:
            return
        search.try_out(variation)
    for pair in pairs:
        pair.row.stage = work.stage + 1


def _remains(bug: Bug, work: Work, trials: Trials) -> bool | None:
    """Return whether a finding's case still shows it, or None if that cannot be told."""
    case: dict[str, Any] = work.cases[bug.id]
    if isinstance(sample := trials.sample(case["config"]), str):
        return None
    setup = work.setups[bug.engine].model_copy(update={"args": case["args"], "env": ON_ONE_CORE})
    reply = trials.ask(setup, sample, case["dtype"])
    if (crash := reply.crash) is not None:
        if triage.is_ours(crash):
            return None
        # A clear refusal is a fix. Any other crash hides whether a silent bug remains.
        return False if triage.is_refusal(crash) else None if bug.silent else True
    if not bug.silent or Base(sample.answers, reply.answers, case["dtype"]).own_gap() is None:
        return False
    # It is also fixed if the gap comes from another open finding of this type, and nothing is wrong at its own place.
    others = [other for other in work.bugs if other is not bug and other.engine == bug.engine and not other.fixed_in]
    explained = {triage.role(other.location) for other in others if other.default and work.model_type in other.types}
    if not (explained := explained - {triage.role(bug.location)}):
        return True
    wrong = {
        triage.role(found.location) for found in triage.faults(trials.judge(setup, sample, case["dtype"], Requests()))
    }
    return not (wrong and wrong <= explained)
