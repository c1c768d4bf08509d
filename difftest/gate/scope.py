"""Tell a regression from a finding that the baseline's run could not have made, because it tested less."""

import re

from difftest.gate.baseline import Cause, Entry
from difftest.trace.effort import EFFORTS
from difftest.trace.plan import within

_NEW_STAGES = ("output",)
"""The stages that the first release lacks, and that a run at low effort may leave out."""
NEW_CODES = ("unread-key", "competing-weights", "dangling-link", "path-is-a-pattern")
"""The codes, in the other stages, for which the first release has no check."""


def is_wider(old: Entry, new: Entry) -> bool:
    """Return whether `new` was run at a higher effort than `old`."""
    return _rank(new.effort) > _rank(old.effort)


def lacks_stage(old: Entry, stage: str) -> bool:
    """Return whether the baseline's run was never going to judge `stage`. One that a crash cut short was."""
    return stage in _NEW_STAGES and not old.coverage.get(stage) and (old.effort is None or not old.crashed)


def is_newly_covered(cause: Cause, old: Entry, new: Entry) -> bool:
    if _rank(cause.effort) > _rank(old.effort) or lacks_stage(old, cause.stage):
        return True
    return old.effort is None and cause.code in NEW_CODES and not _has_new_errors(old, new)


def counts_within(old: Entry, new: Entry) -> dict[str, int]:
    """Return the coverage of `new`, counting only the inputs and tokens of the baseline's effort."""
    if not is_wider(old, new):
        return new.coverage
    kept = [counts for effort, counts in new.added_by.items() if _rank(effort) <= _rank(old.effort)]
    return new.coverage | {name: sum(counts.get(name, 0) for counts in kept) for name in ("inputs", "tokens")}


def _has_new_errors(old: Entry, new: Entry) -> bool:
    """Return whether values are wrong where the baseline's run would have seen it, and has no cause.

    The check that names their cause may be new, but they are a regression all the same.
    """
    known = [_any_layer(other.location) for other in old.causes if other.location]
    wrong = {_any_layer(error.location) for error in new.errors if error.location and error.effort == "quick"}
    return any(not any(within(name, place) for name in known) for place in wrong)


def _any_layer(location: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", location)


def _rank(effort: str | None) -> int:
    return EFFORTS.index(effort) if effort in EFFORTS else 0
