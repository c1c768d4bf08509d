"""Distinguish a point that has a different meaning in the engine from a point that is wrong.

A wrong value is the one that the engine really passed on, so once the replay inserts it into the reference, the
following points agree. A value that only has a different meaning, such as a branch captured before its multiplier,
corrupts the following points instead. They agree again in a second replay that leaves the value out.
"""

from __future__ import annotations

import re
import statistics
from dataclasses import replace

from difftest.judge import activations, rule
from difftest.judge.evidence import Evidence
from difftest.judge.series import Scored
from difftest.trace.replay import Replay

_REACH = 3
"""The most sides between a value and one that it corrupts.

In a parallel block, the MLP's input and output come between the attention output and the sum.
"""
_GROSS = 0.02
"""The median error above which a value may have a different meaning. Such a difference is large on most tokens."""


def suspects(evidence: Evidence) -> set[str]:
    """Return each ``point|side`` to leave out of a second replay."""
    return {item.series.key for chain in _chains(evidence) for item in chain[:-1]}


def confirmed(evidence: Evidence, without_suspects: Replay) -> set[str]:
    """Return the suspects that the second replay showed to be misaligned, and the same suspects in other layers."""
    second = {(i.series.input, i.series.key): i for i in _with_logits(replace(evidence, replay=without_suspects))}

    def agrees(item: Scored) -> bool:
        again = second.get((item.series.input, item.series.key))
        return again is not None and again.score.first is None

    def recovers(item: Scored) -> bool:
        """A small fault elsewhere may remain. The second replay still reports it."""
        again = second.get((item.series.input, item.series.key))
        was_gross = statistics.median(item.series.error) > _GROSS
        return agrees(item) or (again is not None and was_gross and max(again.series.error) < _GROSS / 10)

    chains = _chains(evidence)
    roles = {_role(item) for chain in chains if recovers(chain[-1]) for item in chain[:-1] if not agrees(item)}
    return {item.series.key for chain in chains for item in chain[:-1] if _role(item) in roles}


def _role(item: Scored) -> str:
    """Return the series' key with ``*`` in place of the layer number."""
    return re.sub(r"\.\d+(?=[.|])", ".*", item.series.key, count=1)


def _with_logits(evidence: Evidence) -> list[Scored]:
    """Return each input's sides in order, and then its logits, which are all that follows the last block's output."""
    items = activations.scored(evidence)
    items += [Scored(s, rule.score(s, evidence.plan.dtype)) for s in evidence.replay.series if s.side == "logits"]
    places = {name: place for place, name in enumerate(dict.fromkeys(item.series.input for item in items))}
    return sorted(items, key=lambda item: places[item.series.input])


def _chains(evidence: Evidence) -> list[list[Scored]]:
    """Return runs of diverging sides that closely follow one another, where all but the last have a gross error.

    A run includes the output that follows such an input, although it agrees: it was computed from that input.
    """
    chains: list[list[Scored]] = []
    last = 0
    items = _with_logits(evidence)
    for index, item in enumerate(items):
        if item.score.first is None or not item.score.finite:
            continue
        tail = chains[-1][-1].series if chains else None
        if (
            tail
            and tail.input == item.series.input
            and index - last <= _REACH
            and statistics.median(tail.error) > _GROSS
        ):
            if index > last + 1 and (items[last + 1].series.point, tail.side) == (tail.point, "in"):
                chains[-1].append(items[last + 1])
            chains[-1].append(item)
        else:
            chains.append([item])
        last = index
    return [chain for chain in chains if len(chain) > 1]
