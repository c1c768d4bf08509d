"""vLLM's part of the stand-alone script that `difftest bisect` writes. See `difftest.bisect.standalone`."""

from pathlib import Path
from typing import Any

from difftest.engines.vllm import cpu, parallel
from difftest.trace.capture import Launch

CPU_ENTRY_POINTS = {
    "vllm.platform_plugins": {"difftest_cpu": f"{cpu.__name__}:platform_plugin"},
    "vllm.general_plugins": {"difftest": f"{cpu.__name__}:install"},
}


def cpu_environment(launch: Launch) -> dict[str, str]:
    return cpu.ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def offline_environment(scratch: Path) -> dict[str, str]:
    return {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def arguments(launch: Launch) -> dict[str, Any]:
    chosen: dict[str, Any] = {"max_model_len": launch.max_length, "max_num_seqs": 2, "enforce_eager": True}
    chosen["enable_prefix_caching"] = False
    if launch.parallel.tensor > 1:
        chosen["tensor_parallel_size"] = launch.parallel.tensor
    chosen |= parallel.arguments(launch.parallel)
    if launch.multimodal:
        chosen["limit_mm_per_prompt"] = {"image": 0, "vision_chunk": 0, "video": 0, "audio": 0}
    return chosen


# The script gets a copy of this function's source, so it may use only its own arguments and imports.
def run_engine(model: str, arguments: dict, prompt: list[int], steps: int) -> tuple[list[int], list[dict[int, float]]]:
    """Generate greedily. Return the new tokens, and the top log-probabilities at each position."""
    from vllm import LLM, SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=5, prompt_logprobs=5
    )
    (result,) = LLM(**{"model": model, **arguments}).generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    rows = [*(result.prompt_logprobs or [])[1:], *result.outputs[0].logprobs]
    return list(result.outputs[0].token_ids), [{token: item.logprob for token, item in row.items()} for row in rows]
