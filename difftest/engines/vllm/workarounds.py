"""What difftest changes in vLLM's setup to avoid a problem on a GPU. docs/gpu.md lists them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.workarounds import NEVER_SECONDS, Workaround
from difftest.errors import RefusedDtype
from difftest.observe.wrapping import wrap
from difftest.trace.capture import Launch


def small_batch(launch: Launch) -> dict[str, int]:
    return {"max_num_seqs": min(launch.max_batch, launch.args.get("max_num_batched_tokens") or launch.max_batch)}


def needed(launch: Launch) -> Iterator[Workaround]:
    if on_cpu_route():
        return
    if launch.served and not launch.args.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
        reason = "The cache is sized for the inputs, and CUDA graphs need a recurrent state for each sequence."
        yield Workaround(reason, small_batch(launch))
    if launch.served and launch.patch:
        reason = "vLLM would take a graph that was compiled without the patch, or keep this one for later runs."
        yield Workaround(reason, variables={"VLLM_DISABLE_COMPILE_CACHE": "1"})
    if launch.parallel.ranks > 1:
        reason = "A step may wait for kernels to compile, so only the case's timeout ends it."
        yield Workaround(reason, variables={"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(NEVER_SECONDS)})


def recognise_refused_float32() -> None:
    """Raise `RefusedDtype` where vLLM has an attention backend for a layer in bfloat16, and none in float32."""
    from vllm.v1.attention import selector

    # Each layer chooses its backend as it is built, so no public call can tell ahead. In a release without this
    # function, the runner finds the refusal by starting the engine in the other dtypes.
    if not on_cpu_route() and hasattr(selector, "_cached_get_attn_backend"):
        wrap(selector, "_cached_get_attn_backend", _select)


def _select(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    try:
        return original(*args, **kwargs)
    except ValueError as error:
        asked = kwargs.get("attn_selector_config")
        if asked is None or asked.dtype != torch.float32:
            raise
        try:
            backend = original(*args, **kwargs | {"attn_selector_config": asked._replace(dtype=torch.bfloat16)})
        except ValueError:
            raise error from None
        raise RefusedDtype.by_backend("vllm", backend.get_name()) from error
