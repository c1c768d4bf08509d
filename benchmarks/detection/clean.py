"""The clean runs: no fault is planted, so an alarm is either false or a bug that the engine ships."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
SEEN = ("llama", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3")
"""The rule's constants were chosen on these architectures, though not on these weights."""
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

_IDS = range(4, 512)
_LONG = 4096


@dataclass(frozen=True)
class Clean:
    """One case, for both engines."""

    family: str
    dtype: str
    seed: int
    """0 is the tiny builder's own weights, with default inputs."""
    label: str
    config: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    """Further keys of the case file."""


def cases() -> Iterator[Clean]:
    """Ordered so that a run that is cut short has still seen every family and dtype."""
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


def seeded(family: str, dtype: str, seed: int) -> Clean:
    """Other weights and other tokens. One repeated token is the hardest prompt for the rule."""
    chance = random.Random(f"{family}-{seed}")
    prompts = {
        "short": chance.choices(_IDS, k=chance.randint(2, 20)),
        "long": chance.choices(_IDS, k=chance.randint(88, 140)),
        "repeated": [chance.choice(_IDS)] * chance.randint(21, 40),
    }
    inputs = [
        {"name": name, "token_ids": ids, "completion_ids": chance.choices(_IDS, k=3)} for name, ids in prompts.items()
    ]
    return Clean(family, dtype, seed, f"seed{seed}", keys={"inputs": inputs})
