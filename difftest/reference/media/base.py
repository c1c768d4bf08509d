"""The interface of a kind of media in the reference pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from difftest.trace.media import MediaKind
from difftest.trace.plan import PlannedInput


class Modality(ABC):
    kind: ClassVar[MediaKind]
    unsent: ClassVar[str]
    """The gap to list if the model takes this kind and no input has it."""
    optional: ClassVar[bool] = False
    """Whether only the processor tells that a model takes this kind. Its default inputs may then be left out."""

    @abstractmethod
    def in_config(self, config: dict[str, Any]) -> bool:
        """Return whether the model of this config.json takes this kind."""

    @abstractmethod
    def in_processor(self, processor: Any) -> bool:
        """Return whether transformers' processor takes this kind."""

    @abstractmethod
    def defaults(self, folder: Path, processor: Any) -> list[PlannedInput]:
        """Write the default files into `folder`, and return the inputs that carry them."""
