"""The arguments of SGLang's `Engine` for a launch. Building them does not start the engine."""

from __future__ import annotations

from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.sglang import cpu, lora, parallel, pooling, reload, workarounds
from difftest.engines.sglang.speculation import with_speculation
from difftest.engines.workarounds import apply, model_folder
from difftest.trace.capture import Launch


def engine_arguments(launch: Launch) -> dict[str, Any]:
    """Return difftest's own arguments, overridden by the case's."""
    arguments = pooling.fitted(_defaults(launch), launch) | lora.arguments(launch)
    arguments |= apply(workarounds.needed(launch), launch) | launch.args
    return workarounds.fitted(with_speculation(arguments, launch), launch)


def _defaults(launch: Launch) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model_path": model_folder(launch),
        "dtype": launch.dtype,
        "tp_size": launch.parallel.tensor,
        **parallel.arguments(launch),
        **reload.arguments(launch),
        "trust_remote_code": launch.trust_remote_code,
        "skip_tokenizer_init": not launch.has_tokenizer,
        "log_level": "info",
        # Without these, the pools take all free memory.
        "max_total_tokens": launch.pool_tokens or max(2048, 4 * (launch.max_length + launch.encoder_frames)),
        "max_mamba_cache_size": 6 * max(8, launch.max_batch),
        "max_running_requests": launch.max_batch,
    }
    if not launch.served or on_cpu_route():
        arguments["disable_cuda_graph"] = True
    if launch.single_requests:
        # SGLang refuses its default prefix cache for a recurrent model on a platform that it does not know.
        arguments["disable_radix_cache"] = True
    if not launch.served:
        arguments |= {"disable_radix_cache": not launch.prefix_cache, "enable_custom_logit_processor": True}
        arguments |= {"chunked_prefill_size": launch.chunk} if launch.chunk else {}
    if launch.multimodal and not launch.media:
        arguments["enable_multimodal"] = False
    if on_cpu_route():
        arguments |= cpu.engine_args(launch.dtype, launch.parallel.ranks)
    return parallel.for_attention_replicas(launch, arguments)
