"""Choose a case's inputs from its config, and fix every token that the engines will be fed."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import text_section
from difftest.engines.hf import encoding, media
from difftest.engines.hf.loading import Frontend
from difftest.errors import BadUsage, MissingExtra
from difftest.findings import Gap, Stage
from difftest.reference import transcription
from difftest.reference.media import MODALITIES
from difftest.reference.workload import CROSSES_A_CHUNK
from difftest.trace.media import KINDS
from difftest.trace.plan import PlannedInput, PlanRequest

TOKEN_BUDGET = 1100
"""The longest default input. It crosses windows of up to 1,024."""

_RESERVED = 8
"""A margin in tokens. Engines refuse a request that comes within a few tokens of the model's maximum length."""
_LIMIT_KEYS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings")
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)
AWKWARD = "In 2031,  4096 crates cost $17.25\n\n\t- naïve café, 東京, Привет 🙂  "
_CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
_CONVERSATION: tuple[tuple[str, list[dict[str, Any]]], ...] = (
    ("system", [{"role": "system", "content": "Be brief."}]),
    ("user", [{"role": "user", "content": "Add one."}]),
    ("tool", [{"role": "assistant", "content": "", "tool_calls": [_CALL]}]),
    ("tool", [{"role": "tool", "tool_call_id": _CALL["id"], "content": "Three"}]),
    ("assistant", [{"role": "assistant", "content": "It is 3."}]),
    ("user", [{"role": "user", "content": "Thanks."}]),
)
_PASSAGE = (
    "The ferry left the quay at seven, with forty crates of pears and one piano on deck. By noon the wind had turned, "
    "so the mate lashed the piano to the rail and wrote the change of course in the log. Nobody on the island could "
    "play it, but the school had asked for one every spring since the old harbour wall was rebuilt."
)


@dataclass(frozen=True)
class Limits:
    """The sizes in a config that constrain the inputs."""

    vocabulary: int | None
    positions: int | None
    windows: dict[str, int]
    """Config key -> a position past which attention or the rotary embedding behaves differently."""
    rescales: bool
    """Whether the rotary embedding of every position depends on the length of the sequence."""

    @property
    def switches(self) -> list[int]:
        """The lengths past which the rotary embedding of every position changes."""
        return [size for key, size in self.windows.items() if self.rescales and key.endswith(_LIMIT_KEYS[-1])]

    @classmethod
    def of(cls, config: dict[str, Any]) -> Limits:
        text = text_section(config)
        sizes = {key: value for key, value in leaves(text) if type(value) is int and value > 0}
        positions = next((sizes[key] for key in _LENGTH_KEYS if key in sizes), None)
        keys = [key for key in sizes if key.rpartition(".")[2] in _LIMIT_KEYS and text.get(f"use_{key}") is not False]
        windows = {key: sizes[key] for key in keys if sizes[key] < (positions or sizes[key] + 1)}
        rescales = any(value in ("longrope", "su", "dynamic") for key, value in leaves(text) if key.endswith("type"))
        return cls(sizes.get("vocab_size"), positions, windows, rescales)


class InputPlanner:
    def __init__(
        self, request: PlanRequest, frontend: Frontend, limits: Limits, modalities: Sequence[str], folder: Path
    ) -> None:
        """`modalities` are the kinds of media that the case tests and that the processor takes."""
        self.gaps: list[Gap] = []
        self._request, self._frontend, self._limits = request, frontend, limits
        self._modalities, self._multimodal, self.folder = modalities, bool(modalities), folder

    def inputs(self) -> list[PlannedInput]:
        """Return the case's inputs, or the defaults, with all ids set. Untested limits are recorded in `gaps`."""
        given = self._request.inputs
        planned = [self.finalise(item) for item in (self._defaults() if given is None else given)]
        room, spare = self._limits.positions, _RESERVED - 1 if given is None else 0
        for item in planned:
            if room and (length := len(item.all_ids)) >= room - spare:
                problem = f'Input "{item.name}" has {length} tokens with decode, and the model takes {room - 1}.'
                if given is not None:
                    raise BadUsage(f"{problem} Shorten it, or lower decode_steps.")
                self.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f"{problem} It was left out."))
        planned = [item for item in planned if not room or len(item.all_ids) < room - spare]
        if not planned:
            raise BadUsage(f"No input fits the model's {room} positions. Lower decode_steps.")
        longest = max(len(item.all_ids) for item in planned)
        for key, window in self._limits.windows.items():
            if longest <= window:
                reason = f"No input crosses {key} = {window}. To cross it, add one of more than {window} tokens."
                self.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
        return planned

    def _defaults(self) -> list[PlannedInput]:
        if self._request.task == "transcribe":
            return transcription.defaults(self.folder, self._frontend, self.filler(self._request.decode_steps))
        inputs = []
        if self._frontend.tokenizer is not None:
            inputs += [PlannedInput(name="prompt", prompt="The capital of France is")]
            if encoding.chat_renderer(self._frontend, self._multimodal) is not None:
                inputs += [PlannedInput(name="chat", messages=[{"role": "user", "content": "Name a fruit."}])]
                inputs += self._conversation() if self._request.effort != "quick" else []
            awkward = AWKWARD + (self._frontend.tokenizer.eos_token or "") + " end"
            inputs += [PlannedInput(name="awkward", prompt=awkward, decode_ids=[])]
        room = min(TOKEN_BUDGET, self._limits.positions or TOKEN_BUDGET) - self._request.decode_steps - _RESERVED
        crossable = sorted({limit for limit in self._limits.windows.values() if limit < room})
        longest = min(room, max([CROSSES_A_CHUNK, *(limit + 16 for limit in crossable)]))
        inputs += [PlannedInput(name="long", ids=self.filler(max(1, longest)))]
        # A replay is one prefill, which cannot follow a rotary embedding that changes in the middle of decode.
        for limit in crossable if self._request.decode_steps and not self._limits.rescales else ():
            before = max(1, limit - self._request.decode_steps // 2)
            inputs += [PlannedInput(name=f"decode-across-{limit}", ids=self.filler(before, skip=5))]
        for name in self._modalities:
            inputs += self._with_media(name)
        return inputs

    def _with_media(self, name: str) -> list[PlannedInput]:
        """Return a kind's default inputs. An optional kind is left out at quick effort, unless the case names it."""
        modality, quick = MODALITIES[name], self._request.effort == "quick"
        needed = not modality.optional or self._request.modalities is not None
        try:
            inputs = modality.defaults(self.folder, self._frontend.processor) if needed or not quick else []
        except MissingExtra as error:
            if needed:
                raise
            self.gaps.append(Gap(stage=Stage.PROCESSOR, reason=str(error)))
            return []
        inputs[:1] = [replace(first, effort="quick") if needed else first for first in inputs[:1]]
        return [planned for planned in inputs if planned.effort == "quick" or not quick]

    def spare_clips(self) -> list[PlannedInput]:
        """Return a speech recogniser's default inputs, to fill a batch with."""
        return [*map(self.finalise, self._defaults())]

    def _conversation(self) -> list[PlannedInput]:
        """Return a chat with as many of the system, assistant and tool turns as the chat template accepts."""
        for omitted in ((), ("system",), ("tool",), ("system", "tool")):
            messages = [turn for part, turns in _CONVERSATION if part not in omitted for turn in turns]
            chat = PlannedInput(name="conversation", messages=messages, decode_ids=[], effort="standard")
            with contextlib.suppress(BadUsage):
                return [self.finalise(chat)]
        self.gaps.append(Gap(stage=Stage.PROCESSOR, reason="The chat template refuses a chat of several turns."))
        return []

    def finalise(self, item: PlannedInput) -> PlannedInput:
        """Fill in an input's prompt ids and decode ids, and check them against the vocabulary."""
        if item.messages or item.media:
            item = replace(item, chat_template_kwargs=self._request.template_defaults | item.chat_template_kwargs)
        if self._request.task == "transcribe":
            item = transcription.with_decoder_prompt(item, self._frontend)
        elif item.media:
            item = media.with_frames(self._place_media(item), self._frontend.processor)
        elif encoding.chat_renderer(self._frontend, self._multimodal) is self._frontend.tokenizer:
            item = encoding.with_text_joined(item, self._frontend)
        if not item.ids:
            ids = encoding.token_ids(item, self._frontend, self._multimodal)
            item = replace(item, ids=ids, file_ids=encoding.file_ids(item, self._frontend, self._multimodal))
        if not item.ids:
            raise BadUsage(f'Input "{item.name}" has no tokens.')
        if item.decode_ids is None:
            item = replace(item, decode_ids=self.filler(self._request.decode_steps, skip=11))
        size = self._limits.vocabulary
        if size and max(item.all_ids) >= size and not item.media:
            raise BadUsage(f'Input "{item.name}" has token {max(item.all_ids)}, and the vocabulary ends at {size - 1}.')
        return item

    def _place_media(self, item: PlannedInput) -> PlannedInput:
        """Add the placeholders. A prompt becomes a chat, unless it has placeholders or there is no chat template."""
        counts = {name: len(files) for name, files in item.media_by_kind.items()}
        for name in counts:
            if name not in self._modalities or item.ids:
                raise BadUsage(
                    f'Input "{item.name}" has {KINDS[name].one}, which needs a prompt or messages, and a model that '
                    f'takes {KINDS[name].key}. If the case has "modalities", they must include {name}.'
                )
        if item.prompt is None and not item.messages:  # audio needs no text beside it
            item = replace(item, prompt="")
        if item.prompt is not None:
            tokens = {name: encoding.placeholder(self._frontend.processor, name) for name in counts}
            lacking = [name for name, token in tokens.items() if not token or token not in item.prompt]
            if len(lacking) < len(counts) or encoding.chat_renderer(self._frontend, True) is None:
                return replace(item, prompt="".join(tokens[name] * counts[name] for name in lacking) + item.prompt)
            item = replace(item, prompt=None, messages=[{"role": "user", "content": item.prompt}])
        messages = [dict(message) for message in item.messages or []]
        contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
        placed = Counter(part.get("type") for content in contents for part in content)
        for name, count in counts.items():
            if placed[name] not in (0, count):
                raise BadUsage(
                    f'Input "{item.name}" has {count} files under "{KINDS[name].key}", and its messages have '
                    f"{placed[name]} {name} placeholders."
                )
        if slots := [{"type": name} for name, count in counts.items() if not placed[name] for _ in range(count)]:
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            text = first["content"]
            first["content"] = [*slots, *([{"type": "text", "text": text}] if isinstance(text, str) else text)]
        return replace(item, messages=messages)

    @property
    def image_token(self) -> int | None:
        return getattr(self._frontend.processor, "image_token_id", None)

    def text(self, tokens: int) -> str:
        """Return ordinary text of about this many tokens."""
        return str(self._frontend.tokenizer.decode(self.filler(tokens))).strip()

    def filler(self, count: int, skip: int = 0) -> list[int]:
        """Return `count` ordinary tokens. Unlike the model's greedy choices, they are the same on every machine."""
        tokenizer, size = self._frontend.tokenizer, self._limits.vocabulary
        ids = [] if tokenizer is None else tokenizer(_PASSAGE, add_special_tokens=False)["input_ids"]
        ids = [token for token in ids if not size or token < size]
        if not ids:
            ids = random.Random(0).choices(range(min(3, (size or 100) - 1), size or 100), k=TOKEN_BUDGET)
        return list(itertools.islice(itertools.cycle(ids), skip, skip + count))
