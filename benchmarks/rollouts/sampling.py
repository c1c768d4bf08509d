"""The models, and the rollouts that the engines sample from them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.speed.baseline import run_script
from difftest.checkpoint import tiny
from difftest.checkpoint.files import fetch

Row = dict[str, Any]

_QUESTIONS = (
    "Why is the sea salty?",
    "Write a short poem about a ferry.",
    "What is 17 times 23? Work it out step by step.",
    "Invent five names for a bakery, and explain each.",
    "Write a Python function that reverses a string.",
    "Tell a story about a piano on an island.",
    "How do I plant a pear tree?",
    "Translate into French: the wind has turned.",
)
_PLAIN = {"plain": {"temperature": 1.0}, "cool": {"temperature": 0.7}}
_TRUNCATED = {"top-p": {"temperature": 1.0, "top_p": 0.9}, "all": {"temperature": 0.6, "top_p": 0.95, "top_k": 20}}


@dataclass(frozen=True)
class Source:
    """An engine that samples from one model in one dtype."""

    engine: str
    model: str
    """A model type to build small, or a hub id."""
    dtype: str
    rollouts: int
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.engine}-{self.model.rpartition('/')[2]}-{self.dtype}"

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """SGLang's log-probabilities ignore top-p and top-k, so only vLLM's give renormalised dumps."""
        return _PLAIN | (_TRUNCATED if self.engine == "vllm" else {"top-p": _TRUNCATED["top-p"]})

    def checkpoint(self, work: Path) -> Path:
        if "/" in self.model:
            return fetch(self.model)
        if not (folder := work / self.model).exists():
            tiny.build(self.model, {}, folder)
        return folder

    def requests(self, work: Path) -> list[tuple[list[int], dict[str, Any]]]:
        tokenizer = AutoTokenizer.from_pretrained(self.checkpoint(work))
        chats = [[{"role": "user", "content": question}] for question in _QUESTIONS[: self.rollouts]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        return [(ids, sampling) for sampling in self.settings.values() for ids in prompts]

    def rows(self, work: Path) -> dict[str, list[Row]]:
        """Return the sampled rollouts for each of `settings`."""
        sampled = json.loads((work / f"{self.name}.json").read_text())
        rows = [
            {"token_ids": prompt, "completion_ids": ids, "logprobs": logprobs}
            for (prompt, _), (ids, logprobs) in zip(self.requests(work), sampled, strict=True)
        ]
        return {name: rows[n * self.rollouts :][: self.rollouts] for n, name in enumerate(self.settings)}


SOURCES = (
    Source("sglang", "qwen3", "float32", 8, 96),
    Source("sglang", "qwen3", "bfloat16", 8, 96),
    Source("sglang", "mixtral", "bfloat16", 8, 96),
    Source("sglang", "HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 4, 48),
    Source("vllm", "qwen3", "float32", 4, 40),
    Source("vllm", "qwen3_moe", "bfloat16", 4, 40),
)


def sample(sources: list[Source], work: Path) -> None:
    """Sample from each source that `work` has no rollouts of yet."""
    for engine in dict.fromkeys(source.engine for source in sources):
        jobs = [
            {"model": str(one.checkpoint(work)), "dtype": one.dtype, "tokens": one.tokens, "out": str(out)}
            | {"requests": one.requests(work)}
            for one in sources
            if one.engine == engine and not (out := work / f"{one.name}.json").exists()
        ]
        if jobs:
            (file := work / "job.json").write_text(json.dumps(jobs))
            run_script(engine, Path(__file__).with_name("sample.py"), file)
