"""The output stage's jobs in the reference's interpreter."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.files import read_config
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import text_section
from difftest.engines.sampling import token_ids
from difftest.findings import Gap, Stage
from difftest.reference.jobs import reference_in
from difftest.reference.output import speculation
from difftest.reference.output.ending import Decode
from difftest.reference.output.oracle import Oracle, Vocabulary
from difftest.reference.output.recorded import Recorded
from difftest.reference.output.requests import DefaultRequests, Material
from difftest.trace import records, sampling
from difftest.trace.plan import Plan
from difftest.trace.sampling import Generated, OutputPlan

_PROMPT = "The ferry left the quay at seven, with forty crates of pears"
_FEWEST_TOKENS = 16
"""The ordinary tokens that the default requests need."""


def plan(
    folder: str, out: str, context: int, chunk: int | None, small: bool, batch: int, draft_tokens: int = 0
) -> None:
    """Write the default requests to `out`. The case's own are added by the caller."""
    reference, planned = reference_in(folder), records.read(Path(folder, "plan.json"), Plan)
    checkpoint, tokenizer = Path(reference.request.checkpoint), _tokenizer(folder, planned)
    config = read_config(checkpoint)
    size = text_section(config).get("vocab_size") or planned.tokens or 0
    known = min(size, planned.tokens or size)
    ends = [token for token in _end_tokens(checkpoint, config) if 0 <= token < size]
    special = {*ends, *range(known, size), *_named_tokens(config)}
    if tokenizer is not None:
        special |= {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    result = OutputPlan(requests=[], end_tokens=ends, special_tokens=sorted(token for token in special if token >= 0))
    ordinary = [token for token in range(known) if token not in special]
    if planned.effort != "quick" and len(ordinary) < _FEWEST_TOKENS:
        result.gaps.append(Gap(stage=Stage.OUTPUT, reason="The vocabulary is too small for the default requests."))
    elif planned.effort != "quick":
        deep = planned.effort == "deep"
        material = Material(ordinary, ends, ordinary[-12:], None, None, context, chunk, small, deep, batch)
        requests = DefaultRequests(material if tokenizer is None else _with_text(material, tokenizer, size)).requests()
        result.requests = requests
    if draft_tokens and len(ordinary) >= _FEWEST_TOKENS:
        first = max((request.round + 1 for request in result.requests), default=0)
        result.requests += speculation.requests(planned, ordinary, draft_tokens, context, first)
    records.write(Path(out), result)


def compare(folder: str, output: str, configured: bool) -> None:
    """Check the replies in the engine's folder `output`, and write outputs.json there."""
    planned, root = records.read(Path(folder, "plan.json"), Plan), Path(output)
    sent = records.read(root / sampling.PLAN, OutputPlan)
    generated = records.read(root / sampling.GENERATED, Generated)
    tokenizer = _tokenizer(folder, planned)
    vocabulary = Vocabulary() if tokenizer is None else Vocabulary(_decoders(folder, tokenizer), len(tokenizer))
    epsilon = torch.finfo(getattr(torch, planned.dtype)).eps
    recorded = Recorded(root / sampling.STEPS, sent)
    rows = recorded.drop_rejected(generated.replies)
    outputs = Oracle(sent, generated, recorded, vocabulary, epsilon).compare(configured=configured)
    speculation.add_findings(outputs, sent, generated.replies, rows)
    records.write(root / "outputs.json", outputs)


def _tokenizer(folder: str, planned: Plan) -> Any:
    return reference_in(folder).frontend.tokenizer if planned.tokens else None


def _with_text(material: Material, tokenizer: Any, size: int) -> Material:
    def encode(text: str) -> list[int]:
        return [token for token in tokenizer(text, add_special_tokens=False)["input_ids"] if token < size]

    ends = [*dict.fromkeys([*material.ends, *(token for token in token_ids(tokenizer.eos_token_id) if token < size)])]
    ordinary = set(material.ordinary)
    prompt = [token for token in encode(_PROMPT) if token in ordinary]
    if len(prompt) < 6 or not all(map(encode, "zq")):  # a tokenizer that cannot write English
        return replace(material, ends=ends)
    return replace(material, ends=ends, prompt=prompt, encode=encode, decode=tokenizer.decode)


def _end_tokens(checkpoint: Path, config: dict[str, Any]) -> list[int]:
    """Return the ids at which transformers' `generate` stops."""
    path = checkpoint / "generation_config.json"
    try:
        ids = token_ids((json.loads(path.read_bytes()) if path.exists() else config).get("eos_token_id"))
    except (ValueError, TypeError, AttributeError):  # the checkpoint stage reports a damaged file
        return []
    return [token for token in ids if isinstance(token, int)]


def _named_tokens(config: dict[str, Any]) -> list[int]:
    return [value for key, value in leaves(config) if type(value) is int and key.endswith(("token_id", "token_index"))]


def _decoders(folder: str, tokenizer: Any) -> list[Decode]:
    def by_class(ids: Sequence[int], skip: bool) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=skip))

    def by_file(ids: Sequence[int], skip: bool) -> str:
        if not loaded:
            from tokenizers import Tokenizer

            loaded.append(Tokenizer.from_file(str(file)))
        return str(loaded[0].decode(list(ids), skip_special_tokens=skip))

    loaded: list[Any] = []  # it is slow to load, and needed only if the tokenizer's class disagrees with the engine
    file = reference_in(folder).frontend.folder / "tokenizer.json"
    return [by_class, by_file] if file.exists() else [by_class]
