"""Make SGLang's scheduler retract or abort a request at a fixed step.

From outside the scheduler's process, either would depend on timing. And SGLang reserves memory for all the tokens of
a request that ignores EOS, so a full pool makes it wait rather than retract.
"""

from __future__ import annotations

import contextlib
from typing import Any
from unittest.mock import patch

from difftest.engines import arrival
from difftest.observe.wrapping import wrap

RETRACT_AFTER, ABORT_AFTER = "retract_after", "abort_after"
"""Keys of a request's `custom_params`. Each holds a number of generated tokens."""


def install() -> None:
    # In a release with other internals nothing is retracted or aborted, and the result lists that as a gap.
    with contextlib.suppress(ImportError, AttributeError):
        from sglang.srt.managers import scheduler

        _ = scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL, scheduler.AbortReq
        wrap(scheduler.Scheduler, "update_running_batch", _update_running_batch)
        together = arrival.together(lambda request: request.sampling_params.custom_params)
        wrap(scheduler.Scheduler, "handle_generate_request", together)


def _update_running_batch(original: Any, self: Any, batch: Any) -> Any:
    from sglang.srt.managers import scheduler

    for request in [request for request in batch.reqs if _is_due(request, ABORT_AFTER)]:
        self.abort_request(scheduler.AbortReq(rid=request.rid))
    if not [request for request in batch.reqs if _is_due(request, RETRACT_AFTER)]:
        return original(self, batch)
    # SGLang's own test switch, which takes the code path of a full pool.
    with patch.multiple(scheduler, TEST_RETRACT=True, TEST_RETRACT_INTERVAL=1):
        return original(self, batch)


def _is_due(request: Any, key: str) -> bool:
    """Return true once, when the request has generated the number of tokens under `key`."""
    given = request.sampling_params.custom_params or {}
    due = given.get(key) is not None and len(request.output_ids) >= given[key]
    return bool(due and given.pop(key))
