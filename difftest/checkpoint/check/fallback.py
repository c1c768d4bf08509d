"""Fallback checks that need only the headers, for an architecture that transformers cannot build."""

from __future__ import annotations

import re
from collections import defaultdict

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.layers import DRAFT_COUNT, TOWER, layer_count, text_key, text_layers, text_section, text_stack
from difftest.checkpoint.patterns import filled, in_order, numbers, pattern
from difftest.checkpoint.safetensors_file import TensorHeader
from difftest.findings import Code

_EMBEDDINGS = re.compile(r"(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|embeddings)\.weight$")


def check_fallback(context: Context, result: CheckResult) -> None:
    contents = context.contents
    if context.meta is not None or not contents.tensors or not contents.config:
        return
    names = [*contents.tensors, *contents.index]
    result.checked += len(text_layers(contents.tensors))
    _layers(context, names, result)
    _experts(names, result)
    _embeddings(context, result)


def embeddings(tensors: dict[str, TensorHeader]) -> str | None:
    """Return the name of the text model's input embeddings, or None."""
    found = (name for name, header in tensors.items() if _EMBEDDINGS.search(name) and len(header.shape) == 2)
    text = [name for name in found if not TOWER.search(name) and not numbers(name)]
    return max(text, key=lambda name: tensors[name].shape[0], default=None)


def _layers(context: Context, names: list[str], result: CheckResult) -> None:
    config = context.contents.config
    count, stored = layer_count(config), set(text_layers(names).values())
    if not count or not stored or (context.contents.damage and not context.contents.index):
        return
    key = text_key(config, "num_hidden_layers") if "num_hidden_layers" in text_section(config) else None
    drafts = sum(n for name, n in text_section(config).items() if DRAFT_COUNT.search(name) and type(n) is int)
    summary = f"The config gives {wording.count(count, 'layer')}, and the files hold {len(stored)}"
    if absent := [layer for layer in range(min(count, len(names) + 1)) if layer not in stored]:
        stack = [f"{text_stack(names)}.{layer}" for layer in absent]
        # A hole in the numbering is always an error, but an unknown architecture may count its layers differently.
        report = result.error if absent[0] < max(stored) or key else result.warning
        lacking = f"{summary}: no tensors are stored for {wording.tensors(stack)}."
        report(Code.MISSING_TENSOR, lacking, file=CONFIG, key=key, location=stack[0], layer=absent[0])
    elif max(stored) >= count + drafts:
        result.warning(Code.UNEXPECTED_TENSOR, f"{summary}.", file=CONFIG, key=key)


def _experts(names: list[str], result: CheckResult) -> None:
    """Report the tensors that an expert lacks although other experts in its layer have them."""
    held: dict[tuple[int, str], set[int]] = defaultdict(set)
    last: dict[tuple[int, str], int] = defaultdict(int)
    for name in names:
        if ".experts.*." in (starred := pattern(name)) and len(found := numbers(name)) == 2:
            held[found[0], starred].add(found[1])
            group = (found[0], starred.partition(".experts.")[0])
            last[group] = max(last[group], min(found[1], len(names)))
    absent = in_order(
        filled(starred, (layer, expert))
        for (layer, starred), experts in held.items()
        for expert in range(last[layer, starred.partition(".experts.")[0]] + 1)
        if expert not in experts
    )
    if absent:
        message = f"Other experts of the same layer have these tensors, which are missing: {wording.tensors(absent)}."
        result.error(Code.MISSING_TENSOR, message, location=absent[0], layer=numbers(absent[0])[0])


def _embeddings(context: Context, result: CheckResult) -> None:
    config, tensors = context.contents.config, context.contents.tensors
    if name := embeddings(tensors):
        for key, size in zip(("vocab_size", "hidden_size"), tensors[name].shape, strict=True):
            stated = text_section(config).get(key)
            if type(stated) is int and stated != size:
                result.warning(
                    Code.CONFIG_MISMATCH,
                    f"{name} implies {key} {size} and the config gives {stated}.",
                    file=CONFIG,
                    key=text_key(config, key),
                    location=name,
                )
