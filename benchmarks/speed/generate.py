"""``generate.py ENGINE JOB``: the baseline. Start the engine through its public API, and generate."""

import json
import sys
from pathlib import Path
from typing import Any

Job = dict[str, Any]


def with_transformers(job: Job) -> list[int]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(job["model"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"])
    return [
        model.generate(torch.tensor([ids]), do_sample=False, min_new_tokens=count, max_new_tokens=count).numel()
        - len(ids)
        for ids, count in job["requests"]
    ]


def with_vllm(job: Job) -> list[int]:
    from vllm import LLM, SamplingParams

    llm = LLM(job["model"], dtype=job["dtype"], enforce_eager=True, max_model_len=job["length"])
    prompts = [{"prompt_token_ids": ids} for ids, _ in job["requests"]]
    sampling = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in job["requests"]]
    return [len(result.outputs[0].token_ids) for result in llm.generate(prompts, sampling)]


def with_sglang(job: Job) -> list[int]:
    from difftest.engines.sglang import cpu

    cpu.install()
    from sglang import Engine

    arguments = {"disable_cuda_graph": True, "max_total_tokens": 4096, **cpu.engine_args(job["dtype"], 1)}
    engine = Engine(model_path=job["model"], dtype=job["dtype"], **arguments)
    sampling = [{"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for _, count in job["requests"]]
    results = engine.generate(input_ids=[ids for ids, _ in job["requests"]], sampling_params=sampling)
    engine.shutdown()
    return [len(result["output_ids"]) for result in results]


if __name__ == "__main__":
    asked = json.loads(Path(sys.argv[2]).read_text())
    counts = {"hf": with_transformers, "vllm": with_vllm, "sglang": with_sglang}[sys.argv[1]](asked)
    if counts != [count for _, count in asked["requests"]]:
        sys.exit(f"The engine generated {counts} tokens, which differs from the request.")
