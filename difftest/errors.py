"""The situations that difftest reports to its user as a message, never as a traceback."""

import errno
import os
import re
from enum import IntEnum

_EXHAUSTED = (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT)
# Allocators, safetensors and the engines' own checks raise no type of their own for these.
_EXHAUSTION = re.compile(
    "|".join(map(os.strerror, _EXHAUSTED))
    + r"|out of memory|bad_alloc|ALLOC_FAILED|(not enough|insufficient|no available) (\w+ )?memory|free memory on"
    + "|failed to map segment",
    re.IGNORECASE,
)


class ExitCode(IntEnum):
    OK = 0
    DIVERGED = 1
    USAGE = 2
    COULD_NOT_TEST = 3


class DifftestError(Exception):
    """Its text names the place, the problem and the fix."""

    exit_code = ExitCode.COULD_NOT_TEST


class BadUsage(DifftestError):
    """A flag, a target or a case file is wrong."""

    exit_code = ExitCode.USAGE


class CouldNotTest(DifftestError):
    """Something outside the checkpoint and the engine is in the way: a missing engine, the disk, the hub."""


class Exhausted(CouldNotTest):
    """The machine ran out of memory or disk."""


class Unreadable(DifftestError):
    """This release of an engine keeps something where difftest does not look. Never a divergence."""


def exit_code_of(error: Exception) -> ExitCode:
    return error.exit_code if isinstance(error, DifftestError) else ExitCode.COULD_NOT_TEST


def is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _EXHAUSTED
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or bool(_EXHAUSTION.search(str(error)))


def exhaustion_in(error: BaseException | None) -> Exhausted | None:
    """Also where a library has wrapped it in an exception of its own."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if isinstance(error, Exhausted):
            return Exhausted(str(error))
        # What difftest has put in words may quote the user's.
        if not isinstance(error, DifftestError) and is_exhaustion(error):
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            return Exhausted(f"Out of memory or disk: {cause}. Free some, and run it again.")
        seen.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def stop_if_exhausted(error: BaseException) -> None:
    """For every handler that would otherwise blame the user or the checkpoint, or go on with less."""
    if exhausted := exhaustion_in(error):
        raise exhausted from error
