"""Pipeline, expert and data parallelism in SGLang: its arguments, its ranks, and requests for chosen replicas."""

from __future__ import annotations

import asyncio
import os
import random
import socket
from functools import cache
from pathlib import Path
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.errors import CouldNotTest, Unreadable
from difftest.observe.wrapping import private_api, wrap
from difftest.registry import TRACE_VARIABLE
from difftest.trace.capture import Capture, Launch
from difftest.trace.parallel import Parallel

_SHARED_LIMITS = (
    "tp_size",
    "max_running_requests",
    "max_mamba_cache_size",
    "chunked_prefill_size",
)


def attention_replicas(launch: Launch) -> int:
    """Return how many replicas keep only their attention apart, or 1. SGLang counts their ranks in `tp_size`."""
    return launch.parallel.data if launch.args.get("attn_dp_size", 1) != 1 else 1


def for_attention_replicas(launch: Launch, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return difftest's default arguments, with those that SGLang divides among such replicas multiplied."""
    if (replicas := attention_replicas(launch)) == 1:
        return defaults
    if launch.speculation:
        raise CouldNotTest('difftest cannot judge speculative decoding together with "attn_dp_size". Remove one.')
    shared = {name: defaults[name] * replicas for name in _SHARED_LIMITS if name in defaults}
    # Their sockets are at fixed offsets from `port`, whose default may belong to a server that is running here.
    return defaults | shared | {"dp_size": 1, "port": random.SystemRandom().randrange(10_000, 20_000)}


def sizes(parallel: Parallel) -> dict[str, Any]:
    """Return SGLang's arguments for the sizes other than the tensor-parallel one."""
    named = {"pp_size": parallel.pipeline, "dp_size": parallel.data, "ep_size": parallel.expert}
    return {name: size for name, size in named.items() if size > 1}


def arguments(launch: Launch) -> dict[str, Any]:
    """Return `sizes`, and what difftest sets beside them."""
    parallel, chosen = launch.parallel, sizes(launch.parallel)
    if parallel.pipeline > 1 and "max_running_requests" not in launch.args:
        # Otherwise difftest's limit on requests is divided among the stages, and no step holds the widest batch.
        chosen["pp_max_micro_batch_size"] = launch.max_batch
    if parallel.ranks > 1 and on_cpu_route():
        chosen["sleep_on_idle"] = True  # an idle scheduler's spin takes a core from a busy one
    return chosen


@cache
def stay_on_loopback() -> Unreadable | None:
    """Keep replicas from listening on every interface. Return the error if this release starts them in another way."""
    try:
        with private_api("the start of replicas", "sglang"):  # no argument sets where they listen
            from sglang.srt.distributed import bootstrap
            from sglang.srt.managers import data_parallel_controller

            wrap(data_parallel_controller, "bind_port", lambda _, port: socket.create_server(("127.0.0.1", port)))
            wrap(bootstrap, "_resolve_dist_init_method", _own_file_store)
    except Unreadable as error:
        return error
    return None


def _own_file_store(original: Any, *args: Any, **kwargs: Any) -> str:
    """Give each replica its own file store. They inherit one path, and each has its own port."""
    method = str(original(*args, **kwargs))
    return f"{method}-{kwargs.get('dist_port')}" if method.startswith("file://") else method


def routing(parallel: Parallel, replica: int) -> dict[str, int]:
    """Return the fields that send a request to one replica."""
    return {"routed_dp_rank": replica} if parallel.data > 1 else {}


def generate_on_each(engine: Any, batches: dict[int, dict[str, Any]]) -> None:
    """Run a batch on each of several replicas at the same time. `batches` holds `Engine.generate`'s arguments."""

    async def together() -> None:
        await asyncio.gather(*(engine.async_generate(**batch, routed_dp_rank=to) for to, batch in batches.items()))

    engine.loop.run_until_complete(together())


def own_rank() -> int:
    """Return this scheduler's rank among all replicas. torch's rank starts at 0 in each."""
    import torch

    if (parallel := Capture(Path(os.environ[TRACE_VARIABLE])).parallel()).data == 1:
        return torch.distributed.get_rank()
    with private_api("the rank's replica", "sglang"):
        from sglang.srt.runtime_context import get_parallel

        ranks = get_parallel()
        replica = ranks.attn_dp_rank if ranks.attn_dp_size > 1 else ranks.dp_rank
        return int((replica * parallel.pipeline + ranks.pp_rank) * parallel.tensor + ranks.attn_tp_rank)


def expert_slots(experts: Any) -> list[int]:
    """Return the slot in which this rank runs each expert, or -1 for another rank's."""
    with private_api("the placement of experts", "sglang"):
        if (slots := getattr(experts.dispatcher, "local_expert_mapping", None)) is not None:
            return list(slots.tolist())
        # The dispatcher builds that table in its first step.
        rank, count = getattr(experts.dispatcher, "moe_ep_rank", experts.moe_ep_rank), experts._num_local_routed
        return [n - rank * count if n // count == rank else -1 for n in range(experts._num_global_routed)]
