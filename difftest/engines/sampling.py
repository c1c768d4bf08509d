"""The interface through which the output stage sends free-running requests to an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from difftest.errors import Unreadable
from difftest.trace.sampling import OutputRequest, Reply, Rules


class SamplingClient(ABC):
    """A client of a running engine. The engine's hooks must report each step to `observe.sampler.SamplerTap`."""

    @abstractmethod
    def rules(self) -> Rules: ...

    @abstractmethod
    def send(self, request_id: str, request: OutputRequest) -> Reply:
        """Send a request without waiting for it. Return the reply that `poll` fills in."""

    @abstractmethod
    def poll(self) -> bool:
        """Take in what the engine has produced. Return whether its scheduler is known to have had a turn."""

    @abstractmethod
    def preempt(self) -> None:
        """Make the engine preempt its running requests, and then resume them."""


def refuse_other_samplers(args: Mapping[str, Any], *words: str) -> None:
    """Raise `Unreadable` if an argument whose name has one of `words` changes how tokens are chosen."""
    for name, value in args.items():
        if value and any(word in name for word in words):
            raise Unreadable(
                f"The argument {name} changes how tokens are chosen, in a way that difftest cannot predict."
            )


def token_ids(value: Any) -> list[int]:
    """Return a config's token ids, which may be absent, one id or a collection."""
    return [value] if isinstance(value, int) else sorted(value or ())
