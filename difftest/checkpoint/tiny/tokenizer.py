"""A byte-level tokenizer that needs no training and no download."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from difftest.errors import BadUsage

_PAD, _BOS, _EOS, _ROLE = "<|pad|>", "<|begin|>", "<|end|>", "<|role|>"
_ENCODER_LENGTH = 128
_LETTERS = "etaoinshrdlcumwf"
_SPACE = "\u0120"  # a space, in the byte-level alphabet

_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {{- '<|role|>' + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for item in message.content -%}
      {{- item.text if item.type == 'text' else 'AUDIO' if 'audio' in item.type else
          'VIDEO' if 'video' in item.type else 'PLACEHOLDER' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- eos_token -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|role|>assistant\\n' -}}
{%- endif -%}
"""


def chat_template(image: str = "", audio: str = "", video: str = "") -> str:
    return _TEMPLATE.replace("AUDIO", audio).replace("VIDEO", video).replace("PLACEHOLDER", image)


def byte_tokenizer(size: int, special: Iterable[str] = (), named: dict[str, str] | None = None) -> Any:
    """Build a tokenizer in which ids 0, 1 and 2 are PAD, BOS and EOS.

    ``named`` tokens become attributes, such as ``tokenizer.image_token``.
    """
    reserved = list(dict.fromkeys([_PAD, _BOS, _EOS, _ROLE, *(named or {}).values(), *special]))
    tokens = [*reserved, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if size < len(tokens):
        raise BadUsage(f"vocab_size is {size}, but a tiny checkpoint's tokenizer needs {len(tokens)} or more.")
    merges = [(first, second) for first in _SPACE + _LETTERS for second in _LETTERS][: size - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE(dict(zip(tokens, range(size), strict=False)), merges))
    core.add_special_tokens(reserved)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing(single=f"{_BOS} $A", special_tokens=[(_BOS, 1)])
    core.decoder = decoders.ByteLevel()
    # Left unset, the unknown token is added beyond the vocabulary by some tokenizer classes.
    roles = {"pad_token": _PAD, "unk_token": _PAD, "bos_token": _BOS, "eos_token": _EOS}
    extra = {"extra_special_tokens": named} if named else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template(), **roles, **extra)


def encoder_tokenizer(size: int, config: dict[str, Any]) -> Any:
    """Build a tokenizer like BERT's, which ends each text with a separator and gives a pair's second text type 1."""
    tokenizer, typed = (
        byte_tokenizer(size),
        config.get("type_vocab_size", 0) > 1 and "roberta" not in config["model_type"],
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A {_EOS}",
        pair=f"{_BOS} $A {_EOS} $B:{typed:d} {_EOS}:{typed:d}",
        special_tokens=[(_BOS, 1), (_EOS, 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_input_names=["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        model_max_length=_ENCODER_LENGTH,
        **{"pad_token": _PAD, "unk_token": _PAD, "cls_token": _BOS, "sep_token": _EOS},
    )
