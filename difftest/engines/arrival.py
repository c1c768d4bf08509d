"""Make a batch of requests reach a replica's scheduler together.

They are sent one by one from another process. If the scheduler started on the first, the steps would depend on timing,
and the workload would miss the chunk or the preemption that it was arranged for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from difftest.engines.base import Request

BATCH_SIZE = "difftest_batch_size"
"""The key of the mark in a request's custom parameters: how many requests its replica is being sent."""


def mark(request: Request, requests: Sequence[Request]) -> dict[str, int]:
    """Return the custom parameters that make `request` wait for those of `requests` that go to the same replica."""
    return {BATCH_SIZE: sum(other.input.replica == request.input.replica for other in requests)}


def together(custom_parameters: Callable[[Any], dict[str, Any] | None]) -> Callable[..., Any]:
    """Return a wrapper for a scheduler's method that takes a request. It holds marked ones until all have come."""
    held: list[Callable[[], Any]] = []

    def hold(original: Any, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not (count := (custom_parameters(request) or {}).get(BATCH_SIZE)):
            return original(scheduler, request, *args, **kwargs)
        held.append(lambda: original(scheduler, request, *args, **kwargs))
        if len(held) == count:
            while held:
                held.pop(0)()
        return None

    return hold
