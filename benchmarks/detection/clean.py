"""The clean runs. No fault is planted, so an alarm is either false or a real bug in the engine."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
SEEN = ("llama", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3")
"""The architectures on which the divergence rule's constants were chosen, with other weights."""
UNSEEN = (
    "qwen2",
    "qwen3",
    "mistral",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "phi3",
    "olmo2",
    "granite",
    "cohere",
    "starcoder2",
    "stablelm",
    "glm4",
    "exaone4",
    "smollm3",
    "opt",
    "gpt_bigcode",
    "qwen2_moe",
    "olmoe",
    "granitemoe",
    "glm4_moe",
    "gpt_oss",
    "lfm2",
)
TRAINED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "trained_gpt2": "openai-community/gpt2"}

PARALLEL = {
    "pipeline": ("qwen3", "llama", "lfm2", "deepseek_v3", "qwen3_moe", "qwen2"),
    "expert": ("mixtral", "qwen3_moe", "deepseek_v3", "qwen2_moe", "glm4_moe"),
    "data": ("qwen3", "mixtral", "llama", "lfm2", "deepseek_v3"),
}
"""For each kind of parallelism, the family of each seed."""

SPECULATIVE = {
    "ngram": ("qwen3", "llama", "mixtral", "gemma2", "deepseek_v3"),
    "draft": ("llama", "qwen3", "qwen2", "qwen2_moe", "phi3", "granite"),
    "eagle": ("qwen3", "llama", "qwen2", "qwen3_moe", "qwen3"),
    "eagle3": ("llama", "qwen3", "qwen2", "qwen3", "qwen3_moe"),
    "mtp": ("deepseek_v3", "glm4_moe", "deepseek_v3", "glm4_moe", "deepseek_v3"),
}
"""For each method of speculation, the family of each seed."""
_DRAFT_TOKENS = (3, 2, 4, 1, 3, 1)

LORA = ("qwen3", "llama", "qwen2", "gemma3_text", "qwen3_moe")
"""The family of each seed that runs with two LoRA adapters."""

_IDS = range(4, 512)
_LONG = 4096


@dataclass(frozen=True)
class Clean:
    """One clean case, which runs on both engines."""

    family: str
    dtype: str
    seed: int
    """The seed for shuffling the weights. 0 keeps the tiny builder's weights."""
    label: str
    config: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    """Extra keys of the case file."""


def cases() -> Iterator[Clean]:
    """Yield the clean cases, ordered so that an interrupted benchmark has still covered every family and dtype."""
    for dtype in DTYPES[:2]:
        for family in ("qwen3", "llama"):
            inputs = [{"name": "long", "token_ids": random.Random(family).choices(_IDS, k=_LONG)}]
            yield Clean(family, dtype, 0, str(_LONG), {"max_position_embeddings": 2 * _LONG}, {"inputs": inputs})
    for turn in range(2 * len(DTYPES)):
        for index, family in enumerate((*UNSEEN, *SEEN)):
            number = (index + turn // 2) % len(DTYPES)
            dtype = DTYPES[(number + turn % 2) % len(DTYPES)]
            yield Clean(family, dtype, 0, "default") if turn % 2 else seeded(family, dtype, number + 1)
        if turn < len(DTYPES):
            yield from (Clean(family, DTYPES[turn], 0, "default", keys={"layers": 4}) for family in TRAINED)
    for seed, family in enumerate(LORA, start=1):
        run = seeded(family, DTYPES[(seed - 1) % len(DTYPES)], seed)
        adapters = [{"tiny": {"seed": 2 * seed}}, {"tiny": {"seed": 2 * seed + 1, "r": 4 * seed, "lora_alpha": 12}}]
        yield _with_feature(run, "lora", {"lora": adapters})
    for method, families in SPECULATIVE.items():
        for seed, (family, tokens) in enumerate(zip(families, _DRAFT_TOKENS, strict=False), start=1):
            run, key = seeded(family, DTYPES[(seed - 1) % len(DTYPES)], seed), {"method": method, "tokens": tokens}
            yield _with_feature(run, f"speculative-{method}", {"speculative": key})
    for kind, families in PARALLEL.items():
        for seed, family in enumerate(families, start=1):
            run = seeded(family, DTYPES[(seed - 1) % 2], seed)
            yield _with_feature(run, kind, {f"{kind}_parallel": 2})


def _with_feature(run: Clean, feature: str, keys: dict[str, Any]) -> Clean:
    config = {"head_dim": 64} if run.family == "glm4_moe" else {}  # as it is published; vLLM does not start without
    return replace(run, label=f"{feature}-{run.label}", config=config, keys=run.keys | keys)


def seeded(family: str, dtype: str, seed: int) -> Clean:
    """Return a case with shuffled weights and random tokens. One repeated token is the hardest prompt for the rule."""
    rng = random.Random(f"{family}-{seed}")
    prompts = {
        "short": rng.choices(_IDS, k=rng.randint(2, 20)),
        "long": rng.choices(_IDS, k=rng.randint(88, 140)),
        "repeated": [rng.choice(_IDS)] * rng.randint(21, 40),
    }
    inputs = [
        {"name": name, "token_ids": ids, "completion_ids": rng.choices(_IDS, k=3)} for name, ids in prompts.items()
    ]
    return Clean(family, dtype, seed, f"seed{seed}", keys={"inputs": inputs})
