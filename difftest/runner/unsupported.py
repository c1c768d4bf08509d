"""Refuse the setups that difftest cannot judge, by the name of the argument, before an engine is started."""

from typing import Any

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.runner import parallel
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan

_FEATURES = {
    "data-parallel attention in SGLang before 1.0": ("enable_dp_attention",),
    "several copies of the experts": ("moe_dp_size",),
    "overlapping micro-batches": ("enable_dbo", "ubatch_size", "enable_two_batch_overlap"),
    "experts that move between ranks": ("enable_eplb", "enable_elastic_ep", "elastic_ep_backend"),
    "context parallelism": (
        "prefill_context_parallel_size",
        "decode_context_parallel_size",
        "attn_cp_size",
        "dcp_size",
    ),
    "a pooling model": ("runner", "convert", "is_embedding"),
    "diffusion decoding": ("diffusion_config", "dllm_algorithm"),
    "one half of a disaggregated server": ("disaggregation_mode", "encoder_only"),
}
"""Each feature that breaks an assumption of the replay, with its arguments as vLLM and as SGLang spell them."""
_OFF = ("auto", "generate", "none", "null")
_FORCING = ("enable_trace_replay", "enable_custom_logit_processor")
_POOL, _SPARE = "max_total_tokens", 8
"""The size of SGLang's KV cache, and how many of its tokens a request cannot use."""


def refuse(setup: Setup, plan: Plan, sizes: Parallel | None = None) -> None:
    """Raise `CouldNotTest` if an argument asks for something whose results difftest would misjudge."""
    for feature, names in _FEATURES.items():
        for name in (name for name in names if _is_on(setup.args.get(name))):
            raise CouldNotTest(f'difftest cannot judge {feature}. Remove "{name}" from the args of {setup.name}.')
    parallel.refuse(setup, sizes or Parallel(), plan)
    for name in (name for name in _FORCING if not setup.args.get(name, True)):
        raise CouldNotTest(f'difftest needs "{name}" to force tokens. Remove it from the args of {setup.name}.')
    # SGLang drops or shortens a request that does not fit, without an exception.
    longest, pool = max(plan.inputs, key=lambda planned: len(planned.all_ids)), setup.args.get(_POOL)
    if type(pool) is int and pool < len(longest.all_ids) + _SPARE:
        raise CouldNotTest(
            f'Input "{longest.name}" has {len(longest.all_ids)} tokens, which do not fit in a "{_POOL}" of {pool}. '
            f"Raise that in the args of {setup.name}."
        )


def _is_on(value: Any) -> bool:
    if type(value) is int:
        return value > 1
    return bool(value) and str(value).lower() not in _OFF
