"""Errors that difftest reports as a message, never as a traceback, and the exit codes."""

import errno
import importlib.util
import os
import re
import shlex
import sys
from enum import IntEnum

_EXHAUSTED = (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT)
# Allocators, safetensors and the engines' memory checks raise generic exception types, so the message is matched.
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
    """An expected error, whose message names the place, the problem and the fix."""

    exit_code = ExitCode.COULD_NOT_TEST


class BadUsage(DifftestError):
    """A flag, a target or a case file is wrong."""

    exit_code = ExitCode.USAGE


class CouldNotTest(DifftestError):
    """A failure outside the checkpoint and the engine, such as a missing engine, a disk error or a hub error."""


class Exhausted(CouldNotTest):
    """The machine ran out of memory or disk."""


class MissingExtra(CouldNotTest):
    """A feature needs packages that are extras, and this interpreter lacks them."""

    @classmethod
    def of(cls, need: str, *requirements: str) -> "MissingExtra":
        """Follow the sentence `need` with a command that installs `requirements` here.

        difftest is installed from a clone, so its own name with an extra would not resolve on any index.
        """
        has_pip = importlib.util.find_spec("pip") is not None
        program = (
            [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", sys.executable]
        )
        return cls(f"{need} Install it with: {shlex.join([*program, *requirements])}")


class RefusedDtype(CouldNotTest):
    """On this GPU, the engine has no kernel for the model in float32. The verdict is ``skipped``."""

    @classmethod
    def by_backend(cls, engine: str, backend: str) -> "RefusedDtype":
        needs = f"On this GPU {engine} runs the model's attention with {backend}, which does not take float32."
        return cls(f"{needs} Set dtype to bfloat16 or float16.")


class Unreadable(DifftestError):
    """difftest cannot read the internals of this engine release. This is never reported as a divergence."""


def exit_code_of(error: Exception) -> ExitCode:
    return error.exit_code if isinstance(error, DifftestError) else ExitCode.COULD_NOT_TEST


def is_exhaustion(error: BaseException) -> bool:
    """Return whether `error` itself, ignoring its causes, means that memory or disk space ran out."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _EXHAUSTED
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or bool(_EXHAUSTION.search(str(error)))


def exhaustion_in(error: BaseException | None) -> Exhausted | None:
    """Return an `Exhausted` if `error`, or any exception that it wraps, means that memory or disk space ran out."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if isinstance(error, Exhausted):
            return Exhausted(str(error))
        # difftest's own messages may quote user text, which could match the pattern by accident.
        if not isinstance(error, DifftestError) and is_exhaustion(error):
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            return Exhausted(f"Out of memory or disk: {cause}. Free some, and run it again.")
        seen.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def stop_if_exhausted(error: BaseException) -> None:
    """Raise `Exhausted` if `error` was caused by running out of memory or disk space.

    Call this in every handler that would otherwise blame the user or the checkpoint, or continue with fewer checks.
    """
    if exhausted := exhaustion_in(error):
        raise exhausted from error
