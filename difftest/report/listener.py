"""The callbacks through which a run reports to its caller."""

from difftest.findings import CaseResult


class Listener:
    """A listener that shows nothing, refuses installs and raises every error. The command line subclasses it."""

    def consent(self, question: str) -> bool:
        return False

    def progress(self, line: str) -> None:
        """Show what the run is doing now. The next line replaces this one."""

    def log(self, line: str) -> None:
        """Show a line of progress that should stay visible."""

    def say(self, line: str) -> None:
        """Show a line of the final answer."""

    def result(self, result: CaseResult) -> None:
        """Show the result of one case in one dtype."""

    def error(self, error: Exception) -> None:
        raise error
