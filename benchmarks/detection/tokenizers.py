"""Processor faults. Each corrupts a copy of the checkpoint, from which only the engine loads its tokenizer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

ARGUMENT = {"vllm": "tokenizer", "sglang": "tokenizer_path"}


def no_first_token(folder: Path) -> None:
    _set(folder / "tokenizer.json", post_processor=None)


def spaces_merged(folder: Path) -> None:
    _set(folder / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"Regex": " +"}, "content": " "})


def no_generation_prompt(folder: Path) -> None:
    path = folder / "chat_template.jinja"
    path.write_text(path.read_text(encoding="utf-8").replace("add_generation_prompt", "false"), encoding="utf-8")


def _set(path: Path, **values: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | values), encoding="utf-8")
