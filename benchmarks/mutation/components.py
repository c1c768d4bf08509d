"""The parts of each engine that are mutated, and the models that they serve."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {"num_hidden_layers": 2},
    "mixtral": {"num_hidden_layers": 2},
    "llama": {"num_hidden_layers": 2},
}
"""Model type -> the config of its tiny checkpoint. A line is mutated under the first model that executes it."""
MAIN_MODEL = "qwen3"

COMPONENTS = ("model", "layers", "runner", "scheduler", "cache", "sampler", "detokeniser")
PER_MODEL = ("model", "layers")
"""The components that differ between models."""
BUILDING = ("*/models/*", "*/rotary_embedding/*")
"""The files in which lines are mutated that run only while the engine starts. Elsewhere, few of those are silent."""

_MODEL_FILES = ("qwen2", "qwen3", "mixtral", "llama")
_FILES: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm": {
        "model": tuple(f"model_executor/models/{name}.py" for name in _MODEL_FILES),
        "layers": ("model_executor/layers/*", "ir/ops/*"),
        "sampler": ("v1/worker/gpu/sample/*", "v1/sample/*", "sampling_params.py"),
        "runner": ("v1/worker/gpu*", "v1/worker/utils.py"),
        "scheduler": ("v1/core/sched/*", "v1/request.py"),
        "cache": ("v1/core/*",),
        "detokeniser": (
            "v1/engine/detokenizer.py",
            "v1/engine/logprobs.py",
            "v1/engine/output_processor.py",
            "tokenizers/detokenizer_utils.py",
            "logprobs.py",
            "outputs.py",
        ),
    },
    "sglang": {
        "model": tuple(f"srt/models/{name}.py" for name in _MODEL_FILES),
        "sampler": ("srt/sampling/*", "srt/layers/sampler.py", "srt/layers/*logprob*"),
        "layers": ("srt/layers/*",),
        "runner": ("srt/model_executor/*", "srt/managers/tp_worker.py", "srt/managers/overlap_utils.py"),
        "detokeniser": (
            "srt/managers/detokenizer_manager.py",
            "srt/managers/incremental_detokenize.py",
            "srt/managers/scheduler_components/logprob_result_processor.py",
            "srt/managers/scheduler_components/output_streamer.py",
        ),
        "scheduler": (
            "srt/managers/scheduler.py",
            "srt/managers/schedule_batch.py",
            "srt/managers/schedule_policies/*",
            "srt/managers/scheduler_components/batch_result_processor.py",
            "srt/managers/scheduler_components/prefill_admission.py",
            "srt/managers/decode_rows.py",
            "srt/managers/req.py",
        ),
        "cache": ("srt/mem_cache/*",),
    },
}
"""Engine -> component -> globs of files inside the engine's package. The first match decides."""
ENGINES = tuple(_FILES)


def component_of(engine: str, file: str) -> str | None:
    matching = (name for name, globs in _FILES[engine].items() if any(fnmatchcase(file, glob) for glob in globs))
    return next(matching, None)
