"""``python -m benchmarks.speed.model_alone FOLDER TOKENS``: print the bare model's time and memory as JSON."""

from __future__ import annotations

import json
import os
import sys
import time

import torch
from transformers import LlamaForCausalLM

from benchmarks.speed.watched import memory


def main(folder: str, tokens: str) -> None:
    before, seconds = memory(os.getpid(), "VmRSS"), {}
    models = {dtype: LlamaForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("bfloat16", "float32")}
    for dtype, model in 2 * [*models.items()]:  # the first round only warms up
        started = time.perf_counter()
        with torch.no_grad():
            model(torch.arange(int(tokens))[None] % model.config.vocab_size)
        seconds[dtype] = time.perf_counter() - started
    print(json.dumps({"bytes": memory(os.getpid(), "VmHWM") - before, **seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
