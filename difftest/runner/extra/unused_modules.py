"""Find out which of the modules that the engine never called it really leaves out. No engine is needed."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.judge import Evidence, unused
from difftest.runner.extra.accounting import replay_with
from difftest.runner.extra.base import ExtraRun
from difftest.runner.reference_client import ReferenceClient
from difftest.trace.capture import Capture
from difftest.trace.changes import Change

_MOST_REPLAYS = 7


class UnusedModulesRun(ExtraRun):
    captures = 0

    def after(self, evidence: Evidence, capture: Capture) -> None:
        evidence.unused = find(self.reference, evidence, capture, self.reference.plan_of(capture))


def find(reference: ReferenceClient, evidence: Evidence, capture: Capture, plan_file: Path) -> list[str]:
    """Return, for each wrong block, the fewest uncalled parts without which the reference agrees with the engine."""
    pending = {name: evidence.block_of(name) for name in unused.suspects(evidence)}
    role = {name: name.removeprefix(block) for name, block in pending.items()}
    roles, found = sorted({*role.values()}), list[str]()
    choices = (chosen for count in range(1, len(roles) + 1) for chosen in combinations(roles, count))
    for chosen in islice(choices, _MOST_REPLAYS):
        changes = [Change(kind="skip", target=name) for name in pending if role[name] in chosen]
        try:
            made, replay = replay_with(changes, reference, evidence, capture, plan_file)
        except CouldNotTest:
            break  # the finding then stays at the block
        if made and replay.incomplete == evidence.replay.incomplete:
            right = {pending[change.target] for change in changes}
            right -= unused.wrong_blocks(replace(evidence, replay=replay))
            found += [change.target for change in changes if pending[change.target] in right]
            pending = {name: block for name, block in pending.items() if block not in right}
    return found
