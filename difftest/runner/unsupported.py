"""Refuse the setups that difftest cannot judge, by the name of the argument, before an engine is started."""

from typing import Any

from difftest.case import Case, Setup
from difftest.case.speculation import most_draft_tokens
from difftest.errors import BadUsage, CouldNotTest
from difftest.runner import parallel
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan
from difftest.trace.task import POOLING, Task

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
    "diffusion decoding": ("diffusion_config", "dllm_algorithm"),
    "one half of a disaggregated server": ("disaggregation_mode", "encoder_only"),
}
"""Each feature that breaks an assumption of the replay, with its arguments as vLLM and as SGLang spell them."""
_POOLS = ("runner", "convert", "is_embedding")
_OFF = ("auto", "generate", "none", "null")
_FORCING = ("enable_trace_replay", "enable_custom_logit_processor")
_POOL, _SPARE = "max_total_tokens", 8
"""The size of SGLang's KV cache, and how many of its tokens a request cannot use."""


def refuse(setup: Setup, plan: Plan, sizes: Parallel | None = None) -> None:
    """Raise `CouldNotTest` if an argument asks for something whose results difftest would misjudge."""
    for feature, names in _FEATURES.items():
        for name in (name for name in names if _is_on(setup.args.get(name))):
            raise CouldNotTest(f'difftest cannot judge {feature}. Remove "{name}" from the args of {setup.name}.')
    for name in (name for name in _POOLS if _is_on(setup.args.get(name)) and plan.task not in POOLING):
        raise CouldNotTest(
            f'"{name}" of {setup.name} asks for a pooling model, and this checkpoint generates. Add "task: embed".'
        )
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


def refuse_with_task(case: Case, task: Task) -> None:
    """Raise `CouldNotTest` if the case has a key that is judged only for a model that generates text."""
    given = {
        "LoRA adapters": case.lora,
        "speculative decoding": most_draft_tokens(case),
        "a url": any(setup.url for setup in case.candidates),
        "data parallelism": any(case.parallel_of(setup).data > 1 for setup in case.candidates),
        "another engine as the reference": case.reference.engine != "hf",
        "a tolerance": case.tolerance and task in POOLING,
        'an input with "sampling"': any(item.sampling for item in case.inputs or ()),
    }
    for what in (what for what, found in given.items() if found and task != "generate"):
        raise CouldNotTest(f'difftest cannot judge the task "{task}" together with {what}. Remove that from the case.')
    for item in (item for item in case.inputs or () if item.pair and task not in POOLING):
        raise BadUsage(f'Input "{item.name}" is a pair, which needs a cross-encoder. The task here is "{task}".')


def _is_on(value: Any) -> bool:
    if type(value) is int:
        return value > 1
    return bool(value) and str(value).lower() not in _OFF
