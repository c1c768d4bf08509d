"""Build an audio model's processor."""

from __future__ import annotations

import inspect
from typing import Any

import transformers

from difftest.checkpoint.keys import Config
from difftest.checkpoint.tiny.tokenizer import byte_tokenizer

_FRAMES_PER_SECOND = 50
"""In Whisper's encoder, which most audio towers copy."""

_START, _PREVIOUS, _NO_TIMESTAMPS = "<|startoftranscript|>", "<|startofprev|>", "<|notimestamps|>"
_LANGUAGES, _TASKS = ("<|en|>", "<|de|>"), ("translate", "transcribe")


def feature_extractor(kind: Any, encoder: Config) -> Any:
    """Build an extractor whose features fit the encoder of this config section."""
    facts = {"feature_size": encoder.get("num_mel_bins")}
    if frames := encoder.get("max_source_positions"):
        facts["chunk_length"] = frames // _FRAMES_PER_SECOND
    taken = inspect.signature(kind.__init__).parameters
    return kind(**{name: value for name, value in facts.items() if value and name in taken})


def placeholder(processor: Any) -> str:
    """Return the text that marks a clip's place in a chat."""
    return "".join(str(getattr(processor, f"audio{role}_token", None) or "") for role in ("_bos", "", "_eos"))


def whisper_processor(config: Config, vocabulary: int) -> tuple[Any, Config, Config]:
    """Return the processor, the ids of the special tokens for config.json, and the keys of generation_config.json."""
    special = [_START, *_LANGUAGES, *(f"<|{task}|>" for task in _TASKS), _PREVIOUS, _NO_TIMESTAMPS]
    tokenizer = byte_tokenizer(vocabulary, special)
    tokenizer.chat_template, number = None, tokenizer.convert_tokens_to_ids
    generation = {
        "is_multilingual": True,
        "lang_to_id": {token: number(token) for token in _LANGUAGES},
        "task_to_id": {task: number(f"<|{task}|>") for task in _TASKS},
        "no_timestamps_token_id": number(_NO_TIMESTAMPS),
        "prev_sot_token_id": number(_PREVIOUS),
    }
    processor = transformers.WhisperProcessor(
        feature_extractor(transformers.WhisperFeatureExtractor, config), tokenizer
    )
    return processor, {"decoder_start_token_id": number(_START), "begin_suppress_tokens": None}, generation
