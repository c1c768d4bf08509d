"""Pipeline, expert and data parallelism in vLLM: its arguments, its ranks, and a client that reaches every replica."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from difftest.engines.loopback import confine_tcp_stores
from difftest.errors import Unreadable
from difftest.observe.wrapping import private_api, wrap, wrapped
from difftest.trace.parallel import Parallel

_REPLICAS = "data_parallel_size"


def arguments(parallel: Parallel) -> dict[str, Any]:
    """Return vLLM's arguments for the sizes other than the tensor-parallel one."""
    sizes = {"pipeline_parallel_size": parallel.pipeline, _REPLICAS: parallel.data}
    experts = {"enable_expert_parallel": True} if parallel.expert > 1 else {}
    return {name: size for name, size in sizes.items() if size > 1} | experts


@cache
def stay_on_loopback() -> Unreadable | None:
    """Confine the stores through which replicas find each other. Return the error if this release has other ones."""
    try:
        with private_api("the stores of data parallelism", "vllm"):  # no argument sets where they listen
            confine_tcp_stores("vllm.distributed.utils")
    except Unreadable as error:
        return error
    return None


def start(chosen: dict[str, Any]) -> Any:
    """Return an `LLM` for these arguments.

    `LLM` refuses replicas, since its client sends everything to the first. Its engine still starts them as a server
    does, with their coordinator, so only the client's choice of replica has to be supplied.
    """
    from vllm import LLM

    if (replicas := chosen.get(_REPLICAS) or 1) == 1:
        return LLM(**chosen)
    if unreadable := stay_on_loopback():
        raise unreadable
    with private_api("the engine behind LLM", "vllm"):
        engine = importlib.import_module("vllm.v1.engine.llm_engine").LLMEngine

    def with_replicas(original: Any, engine_args: Any, **options: Any) -> Any:
        engine_args.data_parallel_size = replicas
        return original(engine_args=engine_args, **options | {"enable_multiprocessing": True})

    with wrapped(engine, "from_engine_args", with_replicas):
        llm = LLM(**{name: value for name, value in chosen.items() if name != _REPLICAS})
    with private_api("the client of the replicas", "vllm"):
        _reach_every_replica(llm.llm_engine.engine_core)
    return llm


def route(llm: Any, replica: int) -> None:
    """Send the following requests to one replica."""
    if replicas := getattr(client := llm.llm_engine.engine_core, "core_engines", None):
        client.core_engine = replicas[replica]


def _reach_every_replica(client: Any) -> None:
    def on_each(original: Any, *args: Any, **kwargs: Any) -> Any:
        chosen, results = client.core_engine, []
        try:
            for replica in client.core_engines:
                client.core_engine = replica
                results.append(original(*args, **kwargs))
        finally:
            client.core_engine = chosen
        return results[0]

    # The client would wait to be told that all replicas have stopped, which only their coordinator is told.
    client.is_dp = False
    wrap(client, "call_utility", on_each)
    wrap(client, "abort_requests", on_each)


def rank_of(worker: Any) -> int:
    """Return the worker's rank among all replicas. Its own `rank` starts at 0 in each."""
    config = worker.vllm_config.parallel_config
    replica = getattr(config, "data_parallel_index", config.data_parallel_rank)
    return int(replica * config.tensor_parallel_size * config.pipeline_parallel_size + worker.rank)


def own_choices(experts: Any, routed: Any) -> Any:
    """Return a router's ids [tokens, k] from this replica's first token on, or None if the rank lacks some tokens.

    Replicas that share their experts may gather all their tokens before they route them.
    """
    if getattr(experts.router, "zero_expert_type", None):
        return None  # it returns the id 0 for every expert that has no weights
    chosen = routed[1]
    if not getattr(experts, "do_naive_dispatch_combine", False):
        return None if getattr(getattr(experts, "moe_config", None), "is_sequence_parallel", False) else chosen
    from vllm.forward_context import get_forward_context

    if (config := experts.moe_config).dp_size == 1:
        return chosen
    sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
    return chosen[sum(sizes[: config.dp_rank * len(sizes) // config.dp_size]) :]


def expert_slots(experts: Any) -> list[int]:
    """Return the slot in which this rank runs each expert, or -1 for another rank's."""
    with private_api("the placement of experts", "vllm"):
        layer = experts.routed_experts
        return list(range(layer.global_num_experts)) if layer._expert_map is None else layer._expert_map.tolist()
