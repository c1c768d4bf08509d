"""Replay a capture again, by a reference that has the engine's wrong settings and weights. No engine is needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.findings import Stage
from difftest.judge import Evidence, consequences, verdict
from difftest.runner.extra.base import ExtraRun
from difftest.runner.reference_client import ReferenceClient
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.changes import Change, ChangedReplay
from difftest.trace.replay import Replay

JOBS = "difftest.reference.changes.jobs"


class AccountingRun(ExtraRun):
    captures = 0

    def after(self, evidence: Evidence, capture: Capture) -> None:
        causes, effects = verdict.causes_with_effects(evidence)
        if not causes:
            return
        reference, changed = self.reference, ChangedReplay()
        evidence.changed = changed
        in_caches = {finding.location for finding in effects if finding.stage is Stage.CACHE}
        parameters = [cause.parameter for cause in causes if cause.parameter and cause.location in in_caches]
        changes = [*{cause.change.id: cause.change for cause in causes if cause.change}.values()]
        try:
            if parameters:
                where = {"folder": reference.scratch, "plan": reference.plan_file}
                changed.caches_reached = reference.call(f"{JOBS}:caches_reached", parameters=parameters, **where)
            made, replay = replay_with(changes, reference, evidence, capture, reference.plan_of(capture))
        except CouldNotTest:
            return  # the first replay stands, and the judge lists each cause that was not reproduced as a gap
        if replay.incomplete == evidence.replay.incomplete:  # else the changed reference gave NaN
            changed.reproduced = made
            changed.series, changed.routings = consequences.differences_from(evidence.replay, replay)


def replay_with(
    changes: Sequence[Change], reference: ReferenceClient, evidence: Evidence, capture: Capture, plan_file: Path
) -> tuple[list[str], Replay]:
    """Return the ids of the `changes` that the reference could be given, and its replay of `capture` with them."""
    out = capture.folder / "replay-changed.json"
    where = {"folder": reference.scratch, "plan": plan_file, "root": capture.root, "job": capture.job, "out": out}
    made = changes and reference.call(
        f"{JOBS}:measure", changes=[*map(asdict, changes)], released=evidence.misaligned, **where
    )
    return (list(made), records.read(out, Replay)) if made else ([], Replay())
