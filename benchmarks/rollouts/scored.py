"""Make a clean dump without an engine: random completions, with the log-probabilities that transformers gives them."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_PROMPT = 12


def scored_rows(model: Path, count: int, tokens: int, temperature: float = 1.0, seed: int = 0) -> list[dict[str, Any]]:
    reference, draw, rows = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), random.Random(seed), []
    for _ in range(count):
        ids = draw.choices(range(4, reference.config.vocab_size), k=_PROMPT + tokens)
        rows.append(scored(reference, ids[:_PROMPT], ids[_PROMPT:], temperature))
    return rows


@torch.no_grad()
def scored(reference: Any, prompt: list[int], completion: list[int], temperature: float = 1.0) -> dict[str, Any]:
    logits = reference(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    values = (logits / temperature).log_softmax(1).gather(1, torch.tensor(completion)[:, None])
    return {"token_ids": prompt, "completion_ids": completion, "logprobs": values[:, 0].tolist()}
