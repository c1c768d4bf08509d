"""List the model types, build their tiny checkpoints, and score them as an engine's public API would."""

from __future__ import annotations

import dataclasses
import inspect
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from difftest.checkpoint import tiny
from difftest.checkpoint.architecture import first_line, silenced
from difftest.checkpoint.files import read_config
from difftest.checkpoint.tiny import families
from difftest.checkpoint.tiny.defaults import sub_configs
from difftest.engines.hf import encoding
from difftest.engines.hf.loading import Frontend, load_model
from difftest.errors import CouldNotTest, DifftestError, stop_if_exhausted
from difftest.observe import config_reads
from difftest.reference.hunt.variations import Section, variations_of
from difftest.reference.media import MODALITIES
from difftest.trace.hunt import DECODE_STEPS, Answer, Sample
from difftest.trace.plan import PlannedInput

_PROMPT_TOKENS = 72
"""Enough to cross a tiny model's window, its attention chunk and a block of a recurrent kernel."""
_ORDINARY_TOKENS = range(128, 512)


def model_types() -> dict[str, Any]:
    """Return transformers' version, and each type's kind and published class."""
    tables = {
        "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    types = {
        name: [kind, families.ARCHITECTURES.get(name, architecture)]
        for kind, table in tables.items()
        for name, architecture in table.items()
        # Some types only borrow the class of another, and have no checkpoint under that name.
        if name in families.ARCHITECTURES or _is_own_class(name, architecture, table)
    }
    aliases = {alias: base for alias, (base, _) in families.ALIASES.items()}
    types |= {alias: types[base] for alias, base in aliases.items()}
    return {"version": transformers.__version__, "types": types, "aliases": aliases}


def _is_own_class(name: str, architecture: str, table: dict[str, str]) -> bool:
    sharing = [other for other, its in table.items() if its == architecture]
    return len(sharing) == 1 or getattr(transformers, architecture).config_class.model_type == name


def sample(model_type: str, config: dict[str, Any], out: str, seed: int, image: str) -> dict[str, Any]:
    """Build a checkpoint in `out`, and return its `Sample`. Return ``{"failure": why}`` if transformers rejects it."""
    try:
        with silenced(), torch.no_grad():
            tiny.build(model_type, config, Path(out))
            return dataclasses.asdict(_sample(out, seed, image))
    except Exception as error:  # a config that makes no sense raises anything
        stop_if_exhausted(error)
        known = isinstance(error, DifftestError)
        return {"failure": str(error) if known else f"transformers cannot run the tiny model: {first_line(error)}"}


def _sample(folder: str, seed: int, image: str) -> Sample:
    model, missing = load_model(folder, "float32", False, {})
    if missing:
        raise CouldNotTest(f"transformers does not load what it saved: {missing[0]} is missing.")
    config, ids = read_config(Path(folder)), random.Random(seed).choices(_ORDINARY_TOKENS, k=_PROMPT_TOKENS)
    answers, prompt, longest = {"text": _answer(model, ids, {})}, None, len(ids)
    if MODALITIES["image"].in_config(config):
        prompt, encoded = _with_image(Frontend(folder, False), image)
        answers["image"] = _answer(model, encoded["input_ids"][0].tolist(), encoded)
        longest = max(longest, encoded["input_ids"].shape[1])
    own_code = "auto_map" in config
    return Sample(folder=folder, ids=ids, image_prompt=prompt, longest=longest, answers=answers, has_own_code=own_code)


def _with_image(frontend: Frontend, image: str) -> tuple[str, dict[str, Any]]:
    """Return a prompt with an image's placeholder, and the processor's tensors for it.

    It is no chat, so that an engine's handling of the tiny template cannot hide the model's code.
    """
    turn = {"role": "user", "content": [{"type": "image"}]}
    text = encoding.text_of(PlannedInput(name="image", messages=[turn]), frontend, True, open_turn=False)
    prompt = text.partition("\n")[2].removesuffix(frontend.tokenizer.eos_token) + "Describe it."
    return prompt, encoding.with_media(PlannedInput(name="image", prompt=prompt, images=[image]), frontend)


def _answer(model: Any, ids: list[int], encoded: dict[str, Any]) -> Answer:
    tokens: list[int] = []
    for _ in range(DECODE_STEPS):
        rows = encoding.logits(model, ids + tokens, encoded)[0].float().log_softmax(-1)
        tokens.append(int(rows[-1].argmax()))
    values = rows.gather(1, torch.tensor([*ids[1:], *tokens])[:, None])[:, 0]
    if not values.isfinite().all():
        raise CouldNotTest("transformers' own output is not finite.")
    split = len(ids) - 1
    return Answer(tokens=tokens, prompt=[] if encoded else values[:split].tolist(), output=values[split:].tolist())


def variations(folder: str, seed: int, image: str) -> list[dict[str, Any]]:
    """Return the variations of a built checkpoint, from the keys that transformers reads as it loads and runs it."""
    read: set[str] = set()
    stop = config_reads.record(read, config_reads.in_engine)
    try:
        with silenced(), torch.no_grad():
            _sample(folder, seed, image)
    finally:
        stop()
    config, saved = transformers.AutoConfig.from_pretrained(folder), read_config(Path(folder))
    named = {name: sub for name, sub in sub_configs(config).items() if name in ("text_config", "vision_config")}
    sections = [_section(None, config, saved), *(_section(name, sub, saved[name]) for name, sub in named.items())]
    return [dataclasses.asdict(variation) for variation in variations_of(sections, read)]


def _section(name: str | None, config: Any, saved: dict[str, Any]) -> Section:
    kind = type(config)
    hints = {key: str(hint) for base in reversed(kind.__mro__) for key, hint in inspect.get_annotations(base).items()}
    module = sys.modules.get(kind.__module__.replace(".configuration_", ".modeling_"))
    return Section(
        name=name,
        values={key: value for key, value in config.to_dict().items() if key in hints or key not in saved},
        saved=saved,
        hints=hints,
        source=inspect.getsource(module) if module else "",
    )
