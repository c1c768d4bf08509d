"""The interface through which a running engine is given new weights."""

from abc import ABC, abstractmethod


class Updater(ABC):
    """An engine's live-update API, called as an RL framework calls it."""

    @abstractmethod
    def update(self, folder: str) -> None:
        """Load the checkpoint in `folder`, as where the trainer has GPUs of its own."""

    @abstractmethod
    def cannot_sleep(self) -> str | None:
        """Return why the engine cannot discard its weights here, or None if it can."""

    @abstractmethod
    def sleep_and_update(self, folder: str) -> None:
        """Discard the weights and the KV cache, load `folder` and wake up, as where the trainer shares the GPUs."""
