"""The base class of extra runs, with hooks before, during and after an engine's main run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from difftest.case import Setup
from difftest.judge import Evidence
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import StartedEngine
from difftest.trace.capture import Capture, Launch


@dataclass
class ExtraRun:
    captures: ClassVar[int] = 1
    """The number of full captures that it writes to disk."""
    reference: ReferenceClient
    setup: Setup
    folder: Path
    start: Callable[[Launch, str], AbstractContextManager[StartedEngine]]
    """A function that starts the engine, given a launch and a name for its folder and log."""
    proves_dtype: bool = False
    """Whether this run worked in the case's dtype. If so, a crash in the main run is not a dtype refusal."""

    def before(self, launch: Launch) -> Launch:
        """Run before the main engine starts. Return the launch for the main run."""
        return launch

    def started(self, engine: StartedEngine) -> None:
        """Send jobs to the main engine before its capture."""

    def during(self, engine: StartedEngine) -> None:
        """Send more jobs to the main engine, after its capture."""

    def after(self, evidence: Evidence, capture: Capture) -> None:
        """Add to the evidence, once the main engine has stopped and its capture is replayed."""
