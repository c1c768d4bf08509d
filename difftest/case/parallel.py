"""Work out a setup's parallel sizes from the case's keys and the engine's own arguments, which take precedence."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from difftest.registry import ARGUMENTS, EXPERTS_SPAN_REPLICAS
from difftest.trace.parallel import Parallel

EXPERT_SWITCH = "enable_expert_parallel"
"""vLLM's argument. It takes no size: the experts are split over the tensor-parallel ranks of all replicas."""


def resolve(keys: Parallel, engine: str, args: Mapping[str, Any], given: Callable[[str], int | None]) -> Parallel:
    """Return the sizes that the engine starts with. `given` returns the size in `args` for a meaning of `ARGUMENTS`."""
    data, expert = given("data") or keys.data, given("expert") or keys.expert
    tensor = given("tensor") or keys.tensor
    if tensor == 1 and not given("tensor") and engine != "hf":  # the experts need ranks to be split over
        tensor = max(1, keys.expert // data if engine in EXPERTS_SPAN_REPLICAS else keys.expert)
    if (groups := given("attention_data") or 1) > 1:  # SGLang makes these replicas out of its tensor-parallel ranks
        tensor, data = max(1, tensor // groups), groups
    if EXPERT_SWITCH in args and (expert == 1 or not args[EXPERT_SWITCH]):
        expert = tensor * data if args[EXPERT_SWITCH] else 1
    return Parallel(tensor=tensor, pipeline=given("pipeline") or keys.pipeline, data=data, expert=expert)


def without_sizes(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that remain for a single rank."""
    sizes = {EXPERT_SWITCH, *(name for kind in (*vars(Parallel()), "attention_data") for name in ARGUMENTS[kind])}
    return {name: value for name, value in args.items() if name not in sizes}
