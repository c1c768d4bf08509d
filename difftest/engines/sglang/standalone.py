"""SGLang's part of the stand-alone script that `difftest bisect` writes. See `difftest.bisect.standalone`."""

from pathlib import Path
from typing import Any

from difftest.engines.sglang import cpu, forking, parallel
from difftest.trace.capture import Launch

CPU_ENTRY_POINTS = {
    "sglang.srt.platforms": {"difftest_cpu": f"{cpu.__name__}:platform_plugin"},
    "sglang.srt.plugins": {"difftest": f"{cpu.__name__}:install", "difftest_fork": f"{forking.__name__}:install"},
}


def cpu_environment(launch: Launch) -> dict[str, str]:
    # OpenMP's thread pool does not survive a fork, so transformers must not start one first.
    return cpu.ENVIRONMENT | cpu.variables(launch.dtype, launch.parallel.ranks) | {"OMP_NUM_THREADS": "1"}


def offline_environment(scratch: Path) -> dict[str, str]:
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        "HOST_IP": "127.0.0.1",
        "DUMPER_SERVER_PORT": "-1",
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
        # A file store, so that torch.distributed listens on no port.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
    }


def arguments(launch: Launch) -> dict[str, Any]:
    chosen: dict[str, Any] = {"max_total_tokens": max(2048, 4 * launch.max_length), "max_running_requests": 2}
    chosen |= {"disable_cuda_graph": True, "disable_radix_cache": True}
    if launch.parallel.tensor > 1:
        chosen["tp_size"] = launch.parallel.tensor
    chosen |= parallel.sizes(launch.parallel)
    if launch.multimodal:
        chosen["enable_multimodal"] = False
    return chosen


# The script gets a copy of this function's source, so it may use only its own arguments and imports.
def run_engine(model: str, arguments: dict, prompt: list[int], steps: int) -> tuple[list[int], list[dict[int, float]]]:
    """Generate greedily. Return the new tokens, and the top log-probabilities at each position."""
    import torch
    from sglang import Engine

    if not torch.accelerator.is_available():
        arguments = {"device": "cpu", "attention_backend": "torch_native", **arguments}
    engine = Engine(**{"model_path": model, **arguments})
    sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
    info = engine.generate(input_ids=prompt, sampling_params=sampling, **asked)["meta_info"]
    engine.shutdown()
    rows = [*info["input_top_logprobs"][1:], *info["output_top_logprobs"]]
    return [item[1] for item in info["output_token_logprobs"]], [{item[1]: item[0] for item in row} for row in rows]
