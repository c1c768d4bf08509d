"""Tell a regression from a finding that the baseline's run could not have made, because it tested less."""

import re

from difftest.findings import Stage
from difftest.gate.baseline import Cause, Entry
from difftest.trace.effort import EFFORTS
from difftest.trace.plan import within

SCHEDULED = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)
"""The stages whose counts vary with how the engine schedules its requests."""
_NEW_STAGES = (Stage.OUTPUT,)
"""The stages that the first release lacks, and that a run at low effort may leave out."""
NEW_CODES = ("unread-key", "unused-module", "competing-weights", "dangling-link", "path-is-a-pattern")
"""The codes, in the other stages, for which the first release has no check."""


def is_wider(old: Entry, new: Entry) -> bool:
    """Return whether `new` was run at a higher effort than `old`."""
    return _rank(new.effort) > _rank(old.effort)


def lacks_stage(old: Entry, stage: str) -> bool:
    """Return whether the baseline's run was never going to judge `stage`. One that a crash cut short was."""
    return stage in _NEW_STAGES and not old.coverage.get(stage) and (old.effort is None or not old.crashed)


def is_newly_covered(cause: Cause, old: Entry, new: Entry) -> bool:
    """Return whether the baseline's run could not have found `cause`, nor any error that it is said to explain."""
    if lacks_stage(old, cause.stage):
        return True
    if _rank(cause.effort) > _rank(old.effort):
        return not (cause.location and _any_layer(cause.location) in _newly_wrong(old, new))
    return old.effort is None and cause.code in NEW_CODES and not _newly_wrong(old, new)


def comparable_counts(old: Entry, new: Entry) -> tuple[dict[str, int], dict[str, int]]:
    """Return both entries' coverage, as far as the same workload must give the same counts."""
    if not (_rank(old.effort) or _rank(new.effort)):
        return old.coverage, new.coverage
    before, now = (entry.coverage | _sent(entry, old.effort) for entry in (old, new))
    if _rank(old.effort):  # these then count the inputs that were replayed, of which a fix leaves fewer
        before = {name: count for name, count in before.items() if name not in SCHEDULED}
    return before, now


def _sent(entry: Entry, effort: str | None) -> dict[str, int]:
    """Return the numbers of inputs and tokens that ran, of those that `effort` sends."""
    kept = [counts for adds, counts in entry.added_by.items() if _rank(adds) <= _rank(effort)]
    return {name: sum(c.get(name, 0) for c in kept) for name in ("inputs", "tokens")} if entry.effort else {}


def _newly_wrong(old: Entry, new: Entry) -> set[str]:
    """Return the modules that are wrong on inputs which the baseline's run had, and in which it lists no cause."""
    known = [_any_layer(other.location) for other in old.causes if other.location]
    wrong = {_any_layer(e.location) for e in new.errors if e.location and _rank(e.effort) <= _rank(old.effort)}
    return {place for place in wrong if not any(within(name, place) for name in known)}


def _any_layer(location: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", location)


def _rank(effort: str | None) -> int:
    return EFFORTS.index(effort) if effort in EFFORTS else 0
