"""Put vLLM's scheduler under memory pressure for one round, so that it evicts and preempts as on a full server.

The pool's size can be set only at the start, and only in units that depend on the model. So while a marked request
runs, its scheduler holds the other free blocks, as long-running requests would.
"""

from __future__ import annotations

import contextlib
from typing import Any

from difftest.engines import arrival
from difftest.observe.wrapping import wrap

SPARE_PAGES = "difftest_spare_pages"
"""The key of the mark in a request's `extra_args`."""

_held: dict[str, list[Any]] = {}


def install() -> None:
    # In a release with other internals nothing is preempted, and the result lists that as a gap.
    with contextlib.suppress(ImportError, AttributeError):
        from vllm.v1.core.sched.scheduler import Scheduler

        wrap(Scheduler, "_free_request", _free_request)
        wrap(Scheduler, "add_request", _add_request)
        wrap(Scheduler, "add_request", arrival.together(lambda new: getattr(new.sampling_params, "extra_args", None)))


def _add_request(original: Any, scheduler: Any, request: Any) -> Any:
    if spare := (getattr(request.sampling_params, "extra_args", None) or {}).get(SPARE_PAGES):
        with contextlib.suppress(AttributeError):
            pool = scheduler.kv_cache_manager.block_pool
            # A request takes blocks in each group of layers, and two more in a group that has a recurrent state.
            spare = sum(
                spare * max(1, scheduler.block_size // group.block_size) + 2 * ("Mamba" in type(group).__name__)
                for group in scheduler.kv_cache_manager.coordinator.single_type_managers
            )
            _held[request.request_id] = pool.get_new_blocks(max(0, pool.get_num_free_blocks() - spare))
    return original(scheduler, request)


def _free_request(original: Any, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if blocks := _held.pop(request.request_id, None):
        scheduler.kv_cache_manager.block_pool.free_blocks(blocks)
    return original(scheduler, request, *args, **kwargs)
