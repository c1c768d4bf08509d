"""The situations that difftest reports to its user as a message, never as a traceback."""

from enum import IntEnum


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


class Unreadable(DifftestError):
    """This release of an engine keeps something where difftest does not look. Never a divergence."""
