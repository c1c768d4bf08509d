"""Make a batch of requests reach a replica's scheduler together.

They are sent one by one from another process. If the scheduler started on the first, the steps would depend on timing,
and the workload would miss the chunk or the preemption that it was arranged for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from difftest.engines.base import Request

BATCH_SIZE = "difftest_batch_size"
"""The key of the mark in a request's custom parameters: how many requests its replica is being sent."""


def marks(requests: Sequence[Request], replicas: int) -> dict[int, dict[str, int]]:
    """Return the custom parameters for the requests of each replica. A single replica needs none."""
    counts = Counter(request.input.replica for request in requests)
    return {replica: {BATCH_SIZE: count} if replicas > 1 else {} for replica, count in counts.items()}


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
