"""The arguments of vLLM's `LLM` for a launch. Building them does not start the engine."""

from __future__ import annotations

from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.vllm import lora, parallel, pooling, reload, workarounds
from difftest.engines.vllm.speculation import with_speculation
from difftest.engines.workarounds import apply, model_folder
from difftest.trace.capture import Launch
from difftest.trace.media import KINDS

VISION_CHUNK = "vision_chunk"
"""The modality that some models use for both images and video."""


def engine_arguments(launch: Launch) -> dict[str, Any]:
    """Return difftest's own arguments, overridden by the case's."""
    own = pooling.fitted(_defaults(launch), launch) | lora.arguments(launch) | apply(workarounds.needed(launch), launch)
    return with_speculation(own | launch.args, launch)


def _defaults(launch: Launch) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": model_folder(launch),
        "dtype": launch.dtype,
        "tensor_parallel_size": launch.parallel.tensor,
        **parallel.arguments(launch.parallel),
        **reload.arguments(launch),
        "trust_remote_code": launch.trust_remote_code,
        "skip_tokenizer_init": not launch.has_tokenizer,
        "max_model_len": launch.max_length,
        "use_tqdm_on_load": False,
    }
    if launch.multimodal:
        counts = dict.fromkeys(KINDS, 0) | launch.media
        arguments["limit_mm_per_prompt"] = counts | {VISION_CHUNK: counts["image"] + counts["video"]}
    if launch.served:
        arguments["enforce_eager"] = on_cpu_route()
        if launch.single_requests:  # the default limit makes a slow start
            arguments |= workarounds.small_batch(launch)
    else:
        arguments |= {
            "enforce_eager": True,
            "enable_trace_replay": True,
            "enable_prefix_caching": launch.prefix_cache,
            **workarounds.small_batch(launch),
        }
        arguments |= {} if launch.pool_tokens else {"mm_processor_cache_gb": 0}
    if launch.chunk and not launch.served and launch.args.get("enable_chunked_prefill", True):
        # A step's token budget must fit the largest possible image, so with media the cap is per request instead.
        cap = "long_prefill_token_threshold" if launch.media else "max_num_batched_tokens"
        most = launch.max_length * (1 if launch.media else arguments["max_num_seqs"])
        arguments[cap] = max(min(launch.chunk, most), launch.args.get("max_num_seqs") or 0)
    if launch.encoder_frames and not launch.served:
        # This is also the budget of the encoder, which would otherwise take a batch's clips one at a time.
        arguments["max_num_batched_tokens"] = launch.max_batch * max(launch.encoder_frames, launch.max_length)
    if "gpu_memory_utilization" not in launch.args:
        # Given a size in bytes, vLLM uses this fraction only to check at startup that enough GPU memory is free.
        arguments |= {"kv_cache_memory_bytes": launch.cache_bytes, "gpu_memory_utilization": 0.1}
    return arguments
