"""Tell a point that means something else in the engine from a point that is wrong.

A wrong value is what the engine really went on with, so once it is put into the reference, the next points agree.
A value that only means something else, such as a branch taken before its multiplier, spoils them instead, and they
agree again once it is left out.
"""

from __future__ import annotations

import re
import statistics
from dataclasses import replace

from difftest.judge import activations
from difftest.judge.evidence import Evidence
from difftest.judge.series import Scored
from difftest.trace.replay import Replay

_REACH = 3
"""How many sides later a spoilt one can come. In a parallel block, the MLP's two lie between attention and the sum."""
_GROSS = 0.02
"""A difference of meaning is large on most tokens."""


def suspects(evidence: Evidence) -> set[str]:
    """Each ``point|side`` to leave out of a second replay."""
    return {item.series.key for chain in _chains(evidence) for item in chain[:-1]}


def confirmed(evidence: Evidence, without_suspects: Replay) -> set[str]:
    """Those that the second replay showed to be misaligned, and their likes in the other layers."""
    second = {(i.series.input, i.series.key): i for i in activations.scored(replace(evidence, replay=without_suspects))}

    def agrees(item: Scored) -> bool:
        again = second.get((item.series.input, item.series.key))
        return again is not None and again.score.first is None

    chains = _chains(evidence)
    roles = {_role(item) for chain in chains if agrees(chain[-1]) for item in chain[:-1] if not agrees(item)}
    return {item.series.key for chain in chains for item in chain[:-1] if _role(item) in roles}


def _role(item: Scored) -> str:
    return re.sub(r"\.\d+(?=[.|])", ".*", item.series.key, count=1)


def _chains(evidence: Evidence) -> list[list[Scored]]:
    """Runs of diverging sides that follow one another closely, each but the last of them grossly."""
    chains: list[list[Scored]] = []
    last = 0
    for index, item in enumerate(activations.scored(evidence)):
        if item.score.first is None or not item.score.finite:
            continue
        tail = chains[-1][-1].series if chains else None
        if (
            tail
            and tail.input == item.series.input
            and index - last <= _REACH
            and statistics.median(tail.error) > _GROSS
        ):
            chains[-1].append(item)
        else:
            chains.append([item])
        last = index
    return [chain for chain in chains if len(chain) > 1]
