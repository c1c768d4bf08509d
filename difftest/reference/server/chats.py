"""Render a chat as the reference does, and write the request that sends it to a server."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import read_json
from difftest.engines.base import chat_request
from difftest.engines.hf import encoding
from difftest.findings import Gap, Stage
from difftest.reference.model import ReferenceModel
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.server import ServerRequest

ASK = [{"role": "user", "content": "Plan a trip."}]
_SWITCH = re.compile(r"\b(?:(?:enable|preserve|clear|keep|use|add|include)_(?!generation_prompt)\w+|thinking)\b")


def tool(name: str, **types: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    # Both engines add a null description to a tool that has none, and a template prints it.
    return {"type": "function", "function": {"name": name, "description": "Do it.", "parameters": parameters}}


TOOLS = [tool("book", to="string", days="integer", solo="boolean", via="array")]


class Chats:
    def __init__(self, reference: ReferenceModel, plan: Plan) -> None:
        self.frontend, self.tokenizer = reference.frontend, reference.frontend.tokenizer
        self._multimodal = plan.processor.processor is not None
        self.renderer = encoding.chat_renderer(self.frontend, self._multimodal)
        self.generation = generation_config(reference.request.reference)
        self.gaps: list[Gap] = []
        self._defaults = reference.request.template_defaults

    def chat(self, name: str, **fields: Any) -> PlannedInput:
        chat = PlannedInput(**{"name": f"server: {name}", "messages": ASK, **fields})
        return replace(chat, chat_template_kwargs=self._defaults | chat.chat_template_kwargs)

    def text(self, planned: PlannedInput, open_turn: bool = True) -> str:
        return encoding.text_of(planned, self.frontend, self._multimodal, open_turn)

    def request(self, planned: PlannedInput) -> ServerRequest:
        ids = [planned.ids or encoding.token_ids(planned, self.frontend, self._multimodal)]
        if any("tool_calls" in message for message in planned.messages or ()):
            # vLLM's request puts a call's arguments before its name. That means nothing, but a template may print it.
            reordered = replace(planned, messages=[*map(_arguments_first, planned.messages or ())])
            ids.append(encoding.token_ids(reordered, self.frontend, self._multimodal))
        return ServerRequest(
            name=planned.name,
            body=self.body(planned),
            ids=ids,
            text=self.text(planned),
            file_ids=planned.file_ids or encoding.file_ids(planned, self.frontend, self._multimodal),
        )

    def body(self, planned: PlannedInput) -> dict[str, Any]:
        # The server must add its default variables by itself.
        own = {k: v for k, v in planned.chat_template_kwargs.items() if (k, v) not in [*self._defaults.items()]}
        body = (
            chat_request(replace(planned, chat_template_kwargs=own)) if planned.messages else {"prompt": planned.prompt}
        )
        return body | {"max_tokens": 1, "temperature": 0}

    def switches(self) -> Iterator[tuple[str, bool]]:
        """Yield the template's variables that change the prompt, such as `enable_thinking`, with a value that does."""
        plain = self.text(self.chat(""))
        for name in dict.fromkeys(_SWITCH.findall(str(self.renderer.chat_template))):
            for value in (False, True):
                with contextlib.suppress(encoding.ChatRefused):  # the variable may take only text
                    if self.text(self.chat("", chat_template_kwargs={name: value})) != plain:
                        yield name, value
                        break

    def gap(self, stage: Stage, reason: str) -> None:
        self.gaps.append(Gap(stage=stage, reason=reason))


def call_of(number: int, name: str, arguments: object) -> dict[str, Any]:
    # Mistral's templates demand an id of nine characters.
    return {"id": f"call1234{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments_first(message: dict[str, Any]) -> dict[str, Any]:
    calls = [call | {"function": dict(sorted(call["function"].items()))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def generation_config(folder: str) -> dict[str, Any]:
    """Return a folder's generation settings. Without their own file, transformers takes them from the config."""
    for name in ("generation_config.json", "config.json"):
        with contextlib.suppress(ValueError):
            return read_json(Path(folder, name))
    return {}
