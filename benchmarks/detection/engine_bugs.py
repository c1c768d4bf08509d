"""Alarms on clean runs that were traced to the engine's source. Any other alarm on a clean run counts as false."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.detection.results import Result


@dataclass(frozen=True)
class EngineBug:
    engine: str
    family: str
    code: str
    location: str
    """A glob over the finding's location."""
    evidence: str


BUGS = (
    EngineBug(
        "sglang",
        "mistral",
        "sliding-window",
        "*.self_attn",
        "`models/mistral.py` builds Llama's attention, which never reads `sliding_window`.",
    ),
    EngineBug(
        "sglang",
        "phi",
        "exception",
        "*.self_attn",
        "`models/phi.py` builds `qkv_proj` without `num_key_value_heads`, and fails to load.",
    ),
    EngineBug(
        "sglang",
        "olmoe",
        "exception",
        "*.k_norm.weight",
        "`models/olmoe.py` builds `k_norm` as wide as the queries, and fails to load fewer key heads.",
    ),
    EngineBug(
        "sglang",
        "gemma",
        "activation",
        "*.mlp",
        "`models/gemma.py` uses the exact GELU, where the config says `gelu_pytorch_tanh`.",
    ),
    EngineBug(
        "sglang",
        "exaone4",
        "exception",
        "*.self_attn",
        "`models/exaone4.py` takes the `len` of `sliding_window_pattern`, which transformers saves as a number.",
    ),
    EngineBug(
        "sglang", "gpt_oss", "lossy-cast", "*.sinks", "`models/gpt_oss.py` holds the sinks in bfloat16 in every dtype."
    ),
    EngineBug(
        "sglang",
        "gpt_oss",
        "exception",
        "*.self_attn",
        "`models/gpt_oss.py` builds attention in the config's dtype, not the one asked for, and raises.",
    ),
    EngineBug(
        "vllm",
        "glm4_moe",
        "exception",
        "model.layers.0",
        "`models/glm4_moe.py` needs `head_dim`, which transformers derives and does not save.",
    ),
)


def bugs_behind(result: Result) -> list[EngineBug]:
    """Return the known bugs that explain `result`.

    The list is empty unless they explain every cause, so that a real bug cannot mask a false alarm.
    """
    known = [bug for bug in BUGS if (bug.engine, bug.family) == (result.engine, result.subject)]
    found = [
        [bug for bug in known if cause.code == bug.code and fnmatchcase(cause.location or "", bug.location)]
        for cause in result.causes
    ]
    return [bug for bug in known if any(bug in bugs for bugs in found)] if all(found) else []
