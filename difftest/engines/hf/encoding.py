"""Encode an input with transformers' tokenizer and processor."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.task import task_in
from difftest.engines.base import messages_with
from difftest.engines.hf import audio, media
from difftest.engines.hf.loading import Frontend
from difftest.errors import BadUsage
from difftest.trace.media import KINDS
from difftest.trace.plan import PlannedInput


class ChatRefused(BadUsage):
    """The chat template failed on a chat, as many do on a system or tool turn that their model was not trained on."""


def chat_renderer(frontend: Frontend, multimodal: bool) -> Any:
    """Return the tokenizer or processor that has the chat template, or None.

    A multimodal checkpoint may have a template only in its processor.
    """
    if multimodal and getattr(frontend.processor, "chat_template", None):
        return frontend.processor
    return frontend.tokenizer if getattr(frontend.tokenizer, "chat_template", None) else None


def text_of(planned: PlannedInput, frontend: Frontend, multimodal: bool, open_turn: bool = True) -> str:
    """Return the input's prompt, or its chat rendered as text. `open_turn` adds the start of the assistant's turn."""
    if frontend.tokenizer is None:
        raise BadUsage(f'Input "{planned.name}" is text, and the checkpoint has no tokenizer. Give token_ids.')
    if not planned.messages:
        return planned.prompt or ""
    renderer = chat_renderer(frontend, multimodal)
    if renderer is None:
        raise BadUsage(f'Input "{planned.name}" is a chat, and the checkpoint has no chat template. Give a prompt.')
    messages = planned.messages if renderer is frontend.tokenizer else [*map(_in_parts, planned.messages)]
    return str(_apply_template(renderer, planned, messages, tokenize=False, add_generation_prompt=open_turn))


def with_text_joined(planned: PlannedInput, frontend: Frontend) -> PlannedInput:
    """Join the text parts of each message by newlines, if the tokenizer's template takes only strings.

    transformers would fail or print the list, and each engine joins parts in its own way, so no side would be right.
    """
    messages = planned.messages or []
    if not any(isinstance(message["content"], list) for message in messages):
        return planned
    joined = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list) and all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
        joined.append(message | {"content": content})
    as_text = replace(planned, messages=joined)
    expected = text_of(as_text, frontend, False)
    with suppress(ChatRefused):
        if text_of(replace(planned, messages=[*map(_in_parts, joined)]), frontend, False) == expected:
            return planned
    return as_text


def token_ids(planned: PlannedInput, frontend: Frontend, multimodal: bool) -> list[int]:
    if planned.media:
        return list(with_media(planned, frontend)["input_ids"][0].tolist())
    # A chat template adds the special tokens itself.
    text = text_of(planned, frontend, multimodal)
    return list(frontend.tokenizer(text, add_special_tokens=not planned.messages)["input_ids"])


def file_ids(planned: PlannedInput, frontend: Frontend, multimodal: bool) -> list[int] | None:
    """Return the token ids from tokenizer.json alone, parts of which a tokenizer class can override.

    Return None if the input has media or the file does not exist.
    """
    from tokenizers import Tokenizer

    file = Path(frontend.folder, "tokenizer.json")
    if planned.media or not file.exists():
        return None
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return list(tokenizer.encode(text_of(planned, frontend, multimodal), add_special_tokens=not planned.messages).ids)


def placeholder(processor: Any, kind: str) -> str:
    """Return the token that stands for an image, a clip or a video in a prompt, before the processor expands it."""
    names = (f"{kind}_placeholder_token", f"{kind}_token")
    return str(next(filter(None, (getattr(processor, name, None) for name in names)), ""))


def with_media(planned: PlannedInput, frontend: Frontend) -> dict[str, Any]:
    """Return the processor's outputs for an input with media."""
    processor = frontend.processor
    loaded = media.load(planned, processor)
    options = {name: value for kind in loaded.values() for name, value in kind.options.items()}
    if "mm_token_type_ids" in getattr(processor, "model_input_names", ()):
        options["return_mm_token_type_ids"] = True  # the model needs them, and some processors must be asked
    if frontend.transcribes:
        prompt = frontend.tokenizer(planned.prompt, add_special_tokens=False, return_tensors="pt")["input_ids"]
        features = audio.extractor_of(processor)(loaded["audio"].items, **options, return_tensors="pt")
        return {**features, "input_ids": prompt}
    if not planned.messages:
        items = {KINDS[name].key: kind.items for name, kind in loaded.items()}
        return dict(processor(text=planned.prompt, **items, **options, return_tensors="pt"))
    parts = {name: [{"type": name, name: item} for item in kind.items] for name, kind in loaded.items()}
    messages = [*map(_in_parts, messages_with(planned, parts))]
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(_apply_template(processor, planned, messages, **options))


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
            value = value[..., : len(ids)] if name == "position_ids" else value
            if name == "cross_attention_mask":  # a later token sees the images that the prompt's last token sees
                value = value[:, torch.arange(len(ids)).clamp(max=value.shape[1] - 1)]
            dtype = model.dtype if value.is_floating_point() else value.dtype
            value = value.to(model.device, dtype, copy=True)  # a replay overwrites its inputs
        inputs[name] = value
    inputs |= {"input_ids": torch.tensor([ids], device=model.device), "use_cache": True}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs.pop("input_ids")
        inputs |= {} if encoded else {"encoder_outputs": _stand_in_for_encoder(model)}
    return inputs


def logits(model: Any, ids: list[int], encoded: dict[str, Any]) -> torch.Tensor:
    """Run one prefill of `ids`, and return a row for each token, [1, tokens, width].

    A model without a head gives its last hidden states. A classifier gives its logits, followed by the size of the
    terms that its last layer sums. If it classifies the whole input, every row is the same.
    """
    inputs, sizes = model_inputs(ids, encoded, model), []
    if task_in({"architectures": [type(model).__name__]}) not in ("classify", "score"):
        output = model(**inputs)
        return output["logits"] if "logits" in output else output["last_hidden_state"]

    def measure(layer: torch.nn.Linear, args: Any) -> None:
        sizes.append((args[0].float().square() @ layer.weight.float().square().mean(0)).sqrt())

    last = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
    with last.register_forward_pre_hook(measure):
        found = model(**inputs)["logits"].float()
    size = sizes[-1].reshape(-1, 1) if found.ndim == 3 else sizes[-1].reshape(-1, 1)[-1:]
    return torch.cat([found.reshape(len(size), -1), size], 1).expand(1, len(ids), -1).contiguous()


def _stand_in_for_encoder(model: Any) -> Any:
    """Return an encoder's output, so that a decoder can be probed with tokens alone."""
    from transformers.modeling_outputs import BaseModelOutput

    values = torch.randn(1, 3, model.get_encoder().config.hidden_size, generator=torch.Generator().manual_seed(0))
    return BaseModelOutput(last_hidden_state=values.to(model.device, model.dtype))


def _apply_template(renderer: Any, planned: PlannedInput, messages: list[dict[str, Any]], **options: Any) -> Any:
    from jinja2 import TemplateError

    options = {"add_generation_prompt": True} | options | planned.chat_template_kwargs
    try:
        return renderer.apply_chat_template(messages, tools=planned.tools or None, **options)
    except (TemplateError, TypeError) as error:  # a template that adds a list or a dict to a string raises TypeError
        raise ChatRefused(f'Input "{planned.name}": the chat template cannot render this chat: {error}') from error


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
