"""Refuse the parallel sizes that cannot be started or judged, before an engine is started."""

from __future__ import annotations

import ipaddress
from typing import Any
from urllib.parse import urlsplit

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.registry import EXPERTS_SPAN_REPLICAS
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan
from difftest.trace.settings import Setting

_ADDRESSES = ("data_parallel_address", "master_addr", "dist_init_addr")
_PART_OF_A_DEPLOYMENT = (
    "data_parallel_rank",
    "data_parallel_start_rank",
    "data_parallel_external_lb",
    "data_parallel_hybrid_lb",
    "data_parallel_multi_port_external_lb",
)
_VARIABLES = ("VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_MASTER_IP")


def refuse(setup: Setup, sizes: Parallel, plan: Plan) -> None:
    """Raise `CouldNotTest` if the setup reaches beyond this machine, or if its sizes do not fit it or the model."""
    for name in _beyond_this_machine(setup, sizes)[:1]:
        raise CouldNotTest(
            f'difftest starts every rank itself, on this machine and on loopback. Remove "{name}" from {setup.name}.'
        )
    if not sizes.tensor_only and setup.engine == "hf":
        raise CouldNotTest(f"transformers runs as one rank, so {setup.name} cannot have {sizes.in_words()}.")
    if setup.args.get("ep_num_redundant_experts") or setup.args.get("init_expert_location", "trivial") != "trivial":
        raise CouldNotTest(
            'difftest cannot judge experts that are copied or renumbered. Remove "ep_num_redundant_experts" and '
            f'"init_expert_location" from the args of {setup.name}.'
        )
    if sizes.tensor > 1 and str(setup.args.get("moe_a2a_backend")).lower() != "none":
        raise CouldNotTest(
            f'difftest cannot judge a request whose tokens are scattered over ranks. Remove "moe_a2a_backend" from the '
            f'args of {setup.name}, or make "attn_dp_size" equal to "tp_size".'
        )
    if plan.layers and sizes.pipeline > plan.layers:
        raise CouldNotTest(f"{sizes.pipeline} pipeline stages need as many layers, and the model has {plan.layers}.")
    if sizes.expert == 1:
        return
    routes = any(Setting.TOP_K in settings for settings in plan.settings.get("values", {}).values())
    if plan.reference and not routes and not any("expert" in tensor for tensor in plan.parameters):
        raise CouldNotTest("The model has no experts to split. Remove expert_parallel or the engine's argument for it.")
    if setup.engine in EXPERTS_SPAN_REPLICAS:
        if sizes.expert != (ranks := sizes.tensor * sizes.data):
            raise CouldNotTest(
                f"{setup.engine} splits experts over tensor_parallel x data_parallel ranks, which is {ranks}, and "
                f"expert_parallel is {sizes.expert}. Make the two equal."
            )
    elif (ranks := sizes.tensor * (setup.argument("attention_data") or 1)) % sizes.expert:
        raise CouldNotTest(
            f"{setup.engine} splits experts over its tensor-parallel ranks, so their number, {ranks}, must be "
            f"a multiple of expert_parallel, which is {sizes.expert}."
        )


def _beyond_this_machine(setup: Setup, sizes: Parallel) -> list[str]:
    """Return the arguments and variables that make the engine one part of a deployment on several machines."""
    args = setup.args
    names = [name for name in _PART_OF_A_DEPLOYMENT if args.get(name) is not None and args[name] is not False]
    addresses = (*_ADDRESSES, "host") if (setup.argument("attention_data") or 1) > 1 else _ADDRESSES
    names += [name for name in addresses if args.get(name) and not _is_loopback(args[name])]
    expected = {"nnodes": 1, "data_parallel_size_local": sizes.data, "data_parallel_backend": "mp"}
    names += [name for name, value in expected.items() if args.get(name) not in (None, value)]
    return names + [name for name in _VARIABLES if name in setup.env]


def _is_loopback(address: Any) -> bool:
    """Return whether ``HOST`` or ``HOST:PORT`` is on loopback. No name is looked up."""
    try:
        host = address if address == "::1" else urlsplit(f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
