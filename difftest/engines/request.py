"""One input, as an adapter is given it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from difftest.trace.plan import PlannedInput

MediaSink = Callable[[list[Mapping[str, Any]]], None]
"""A callback that receives the processor's outputs by name, one mapping per file."""


@dataclass(frozen=True)
class Request:
    """One input, as it is sent to the engine."""

    id: str
    input: PlannedInput
    cache_salt: str | None
    """Only requests with the same salt may share a prefix cache."""
    keep_media: MediaSink
    """The callback to give the processor's tensors to before the model runs, if the input has media."""
