"""Map errors and signals to exit codes. Exit code 1 means "diverged", so no other failure may use it."""

import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from typer.core import TyperGroup

from difftest.errors import DifftestError, ExitCode, exhaustion_in, exit_code_of


class Stopped(KeyboardInterrupt):
    """Raised on SIGTERM or SIGHUP. Like Ctrl-C it unwinds the stack, so that running engines are shut down."""

    def __init__(self, number: int) -> None:
        self.number = number


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run the command, and handle the exceptions for which Typer would choose the exit code.

        Typer would exit with 1 on `EOFError` and `BrokenPipeError`.
        """
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as stop:
            _end("Interrupted.", 128 + getattr(stop, "number", signal.SIGINT))
        except (EOFError, BrokenPipeError) as error:
            _end(describe(error), ExitCode.COULD_NOT_TEST)


def run_and_exit(app: Callable[..., Any]) -> None:
    """Run `app` with handlers for the stop signals, and turn any exception into a message and an exit code."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        app(prog_name="difftest")
    except SystemExit as ended:
        # A bad flag fails before the command runs, and git bisect would treat exit code 2 as a bad commit.
        if ended.code == ExitCode.USAGE and "--git-bisect" in sys.argv:
            from difftest.bisect.git import CANNOT_TEST

            sys.exit(CANNOT_TEST)
        raise
    except Exception as error:
        _end(describe(error), exit_code_of(error))


def describe(error: Exception) -> str:
    """Return the message for an expected error, and a traceback for any other."""
    if known := error if isinstance(error, DifftestError) else exhaustion_in(error):
        return str(known)
    trace = "".join(traceback.format_exception(error))
    return f"{trace}This is a fault in difftest, and says nothing about the checkpoint."


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(number)


def _end(message: str, code: int) -> NoReturn:
    # Imported here, so that --help stays quick.
    from difftest.report.screen import Screen

    Screen(sys.stderr).say(message)
    sys.exit(int(code))
