"""``sample.py ENGINE JOB``: sample rollouts through the engine's public API, as an RL framework does."""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Sampled = list[tuple[list[int], list[float]]]
"""Each request's tokens and their log-probabilities."""


def with_vllm(job: Job) -> Sampled:
    from vllm import LLM, SamplingParams

    # verl asks for the log-probabilities after temperature and top-p. vLLM's default is those before.
    options = {"enforce_eager": True, "max_model_len": 512, "logprobs_mode": "processed_logprobs"}
    llm = LLM(job["model"], dtype=job["dtype"], **options)
    prompts = [{"prompt_token_ids": ids} for ids, _ in job["requests"]]
    common = {"max_tokens": job["tokens"], "ignore_eos": True, "logprobs": 0}
    results = llm.generate(prompts, [SamplingParams(**common, **sampling) for _, sampling in job["requests"]])
    outputs = [result.outputs[0] for result in results]
    return [
        (list(one.token_ids), [row[token].logprob for token, row in zip(one.token_ids, one.logprobs, strict=True)])
        for one in outputs
    ]


def with_sglang(job: Job) -> Sampled:
    from sglang import Engine

    from difftest.engines.sglang import cpu

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
    arguments = {"disable_cuda_graph": True, "max_total_tokens": 16384, **cpu.engine_args(job["dtype"], 1)}
    engine = Engine(model_path=job["model"], dtype=job["dtype"], random_seed=0, **arguments)
    results = engine.generate(
        input_ids=[ids for ids, _ in job["requests"]],
        sampling_params=[{"max_new_tokens": job["tokens"], "ignore_eos": True, **one} for _, one in job["requests"]],
        return_logprob=True,
    )
    engine.shutdown()
    rows = [result["meta_info"]["output_token_logprobs"] for result in results]
    return [([row[1] for row in one], [row[0] for row in one]) for one in rows]


def write(engine: str, job: Job) -> None:
    Path(job["out"]).write_text(json.dumps({"vllm": with_vllm, "sglang": with_sglang}[engine](job)))


def import_once(engine: str) -> None:
    if engine == "sglang":
        from difftest.engines.sglang import cpu, forking

        cpu.install()
        forking.install()
    else:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm.entrypoints.llm  # noqa: F401


if __name__ == "__main__":
    import_once(sys.argv[1])
    for asked in json.loads(Path(sys.argv[2]).read_text()):
        (child := multiprocessing.get_context("fork").Process(target=write, args=(sys.argv[1], asked))).start()
        child.join()
        if child.exitcode:
            sys.exit(f"Sampling from {asked['model']} failed.")
