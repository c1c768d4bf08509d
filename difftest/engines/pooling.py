"""The interface through which a pooling model is sent its inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from difftest.engines.request import Request
from difftest.trace.plan import PlannedInput


class Tokenized(BaseException):
    """Aborts a request once it is tokenised. Not an `Exception`, so that an engine's handlers do not catch it."""


class Pooler(ABC):
    """An engine's API for embeddings, classes and scores."""

    @abstractmethod
    def token_ids(self, planned: PlannedInput) -> list[int]:
        """Tokenise a prompt or a pair, with truncation if a request can ask for it."""

    @abstractmethod
    def pool(self, requests: Sequence[Request]) -> list[Any]:
        """Run the requests together, and return what the API gives for each, as numbers.

        The requests are all pairs, which are sent as text for the sake of their token types, or all ids.
        """
