"""Find the known errors that have become larger, or that reach more tokens or modules than in the baseline."""

from collections.abc import Iterator

from difftest.findings import Stage
from difftest.gate import scope
from difftest.gate.baseline import Entry, Error
from difftest.trace.effort import EFFORTS

LARGER = 1.5
"""The factor by which a known error's worst token, or its root mean square, must grow to count."""
WIDER = 0.1
"""The share of all tokens that must have become wrong to count."""
CLEARLY_WRONG = 2.0
"""The multiple of its limit from which an error's extent counts. Nearer the limit, rounding moves tokens across it."""


def grown(old: Entry, new: Entry) -> Iterator[str]:
    """Yield a sentence for each known error that has grown."""
    before = {error.identity: error for error in old.errors}
    for error in new.errors:
        if (known := before.get(error.identity)) and (_is_larger(known, error) or _is_wider(known, error)):
            yield f"{error} grew from {_in_words(known)} to {_in_words(error)}."


def spread(old: Entry, new: Entry) -> list[Error]:
    """Return the clear errors at places that agreed for the baseline, on inputs that it ran."""
    if old.effort is None:
        return []
    known, ran = {error.identity for error in old.errors}, EFFORTS[: EFFORTS.index(old.effort) + 1]
    added = [e for e in new.errors if e.identity not in known and e.effort in ran]
    # Ids, requests and replies are compared exactly, and so have no limit.
    return [e for e in added if not 0 < e.over_limit < CLEARLY_WRONG and not scope.lacks_stage(old, e.stage)]


def _is_larger(old: Error, new: Error) -> bool:
    return new.worst > LARGER * old.worst or new.rms > LARGER * old.rms


def _is_wider(old: Error, new: Error) -> bool:
    if not (old.tokens and new.tokens) or new.over_limit < CLEARLY_WRONG:
        return False
    return new.wrong / new.tokens >= old.wrong / old.tokens + WIDER


def _in_words(error: Error) -> str:
    if error.stage is Stage.OUTPUT:
        return f"{error.worst:g} of the greedy requests"
    size = f"{error.worst:.2g}"
    return f"{size} on {error.wrong} of {error.tokens} tokens (rms {error.rms:.2g})" if error.tokens else size
