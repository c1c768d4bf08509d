"""Encode an input with transformers' tokenizer and processor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from difftest.engines.base import messages_with
from difftest.engines.hf.loading import Frontend
from difftest.errors import BadUsage, stop_if_exhausted
from difftest.trace.plan import PlannedInput


def chat_renderer(frontend: Frontend, multimodal: bool) -> Any:
    """Return the tokenizer or processor that has the chat template, or None.

    A multimodal checkpoint may have a template only in its processor.
    """
    if multimodal and getattr(frontend.processor, "chat_template", None):
        return frontend.processor
    return frontend.tokenizer if getattr(frontend.tokenizer, "chat_template", None) else None


def text_of(planned: PlannedInput, frontend: Frontend, multimodal: bool) -> str:
    """Return the input's prompt, or its chat rendered as text."""
    if frontend.tokenizer is None:
        raise BadUsage(f'Input "{planned.name}" is text, and the checkpoint has no tokenizer. Give token_ids.')
    if not planned.messages:
        return planned.prompt or ""
    renderer = chat_renderer(frontend, multimodal)
    if renderer is None:
        raise BadUsage(f'Input "{planned.name}" is a chat, and the checkpoint has no chat template. Give a prompt.')
    messages = planned.messages if renderer is frontend.tokenizer else [*map(_in_parts, planned.messages)]
    return str(renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def token_ids(planned: PlannedInput, frontend: Frontend, multimodal: bool) -> list[int]:
    if planned.images:
        return list(with_images(planned, frontend)["input_ids"][0].tolist())
    # A chat template adds the special tokens itself.
    text = text_of(planned, frontend, multimodal)
    return list(frontend.tokenizer(text, add_special_tokens=not planned.messages)["input_ids"])


def file_ids(planned: PlannedInput, frontend: Frontend, multimodal: bool) -> list[int] | None:
    """Return the token ids from tokenizer.json alone, parts of which a tokenizer class can override.

    Return None if the input has images or the file does not exist.
    """
    from tokenizers import Tokenizer

    file = Path(frontend.folder, "tokenizer.json")
    if planned.images or not file.exists():
        return None
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return list(tokenizer.encode(text_of(planned, frontend, multimodal), add_special_tokens=not planned.messages).ids)


def with_images(planned: PlannedInput, frontend: Frontend) -> dict[str, Any]:
    """Return the processor's outputs for an input with images."""
    from transformers.image_utils import load_image

    def opened(path: str) -> Any:
        try:
            return load_image(path)
        except (OSError, ValueError) as error:
            stop_if_exhausted(error)
            raise BadUsage(f'Input "{planned.name}": {path} cannot be read as an image ({error}).') from error

    processor = frontend.processor
    if not planned.messages:
        return dict(processor(text=planned.prompt, images=[*map(opened, planned.images)], return_tensors="pt"))
    messages = [*map(_in_parts, messages_with(planned, lambda path: {"type": "image", "image": opened(path)}))]
    return dict(
        processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    )


def model_inputs(ids: list[int], encoded: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return the model's keyword arguments for one prefill of `ids`.

    The processor's per-token tensors in `encoded` are cut to the length of `ids`, or padded as if with text tokens.
    """
    inputs: dict[str, Any] = {}
    per_token = encoded["input_ids"].shape if encoded else None
    for name, value in encoded.items():
        if torch.is_tensor(value):
            if value.shape == per_token:
                filler = 1 if name == "attention_mask" else 0
                value = torch.nn.functional.pad(value, (0, len(ids) - value.shape[1]), value=filler)
            dtype = model.dtype if value.is_floating_point() else value.dtype
            value = value.to(model.device, dtype, copy=True)  # a replay overwrites its inputs
        inputs[name] = value
    return inputs | {"input_ids": torch.tensor([ids], device=model.device), "use_cache": True}


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
