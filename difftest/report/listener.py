"""How a run talks to its caller."""

from difftest.findings import CaseResult


class Listener:
    """This base class shows nothing, allows no install and raises each error. The command line overrides it."""

    def consent(self, question: str) -> bool:
        return False

    def progress(self, line: str) -> None:
        """Take what the run is doing now. The next line replaces it."""

    def log(self, line: str) -> None:
        """Take a line of progress that should stay visible."""

    def say(self, line: str) -> None:
        """Take a line of the answer."""

    def result(self, result: CaseResult) -> None:
        """Take the result of one case in one dtype."""

    def error(self, error: Exception) -> None:
        raise error
