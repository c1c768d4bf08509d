"""Plan the requests for a server: chats whose ids are known, and replies that the chat template itself rendered."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import read_json
from difftest.engines.base import chat_request
from difftest.engines.hf import encoding
from difftest.engines.sampling import token_ids
from difftest.findings import Gap, Stage
from difftest.reference.jobs import reference_in
from difftest.reference.model import ReferenceModel
from difftest.trace import records
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.server import Message, ServerExchange, ServerOptions, ServerRequest, ToolCall

_MOST_INPUTS = 32
_SPARE_TOKENS = 2
"""A forced reply may run this far past its end token, so that it stops because of that token and not its length."""
_MARGIN = 8
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_SWITCH = re.compile(r"\b(?:(?:enable|preserve|clear|keep|use|add|include)_(?!generation_prompt)\w+|thinking)\b")

_ASK = [{"role": "user", "content": "Plan a trip."}]
_PARTS = ("Plan a trip.", "Be brief.")
_CONTENT, _REASONING = "Go north, café 🙂.", "It is near."
_TYPES = {"to": "string", "days": "integer", "solo": "boolean", "via": "array"}
_PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in _TYPES.items()}}
# Both engines add a null description to a tool that has none, and a template prints it.
_TOOLS = [{"type": "function", "function": {"name": "book", "description": "Book it.", "parameters": _PARAMETERS}}]
_ARGUMENTS: list[dict[str, Any]] = [{"to": 'Le "Cap" é', "days": 3, "solo": True, "via": ["a", "b"]}, {"days": 1}]


def plan(folder: str, out: str, options: dict[str, Any]) -> None:
    """Write the requests for a server with these `ServerOptions` to `out`."""
    planned = records.read(Path(folder, "plan.json"), Plan)
    planner = _Planner(reference_in(folder), planned, records.build(ServerOptions, options))
    records.write(Path(out), planner.exchange())


def decode(folder: str, prompts: list[list[int]]) -> list[str]:
    tokenizer = reference_in(folder).frontend.tokenizer
    return [tokenizer.decode([token for token in ids if 0 <= token < len(tokenizer)]) for ids in prompts]


class _Planner:
    def __init__(self, reference: ReferenceModel, plan: Plan, options: ServerOptions) -> None:
        self._frontend, self._tokenizer = reference.frontend, reference.frontend.tokenizer
        self._plan, self._options, self._gaps = plan, options, list[Gap]()
        self._defaults = reference.request.template_defaults
        self._multimodal = plan.processor.processor is not None
        self._renderer = encoding.chat_renderer(self._frontend, self._multimodal)
        self._generation = _generation_config(reference.request.reference)

    def exchange(self) -> ServerExchange:
        requests = [*self._inputs()] if self._tokenizer is not None else []
        if self._tokenizer is None or self._renderer is None:
            self._gap(Stage.OUTPUT, "The server's chats, parsers and sampling defaults need a chat template.")
        else:
            requests += self._chats()
            requests += [*self._defaults_and_adapters(), *self._replies()] if self._options.forces else []
        if not self._options.takes_tools and any("tools" in request.body for request in requests):
            self._gap(Stage.PROCESSOR, "Without --enable-auto-tool-choice, the server takes no chat with tools.")
            requests = [request for request in requests if "tools" not in request.body]
        return ServerExchange(options=self._options, requests=[*filter(self._fits, requests)], gaps=self._gaps)

    def _inputs(self) -> Iterator[ServerRequest]:
        texts = [p for p in self._plan.inputs if (p.messages or p.prompt is not None) and not (p.derived or p.adapter)]
        chosen = [planned for planned in texts if not planned.media][:_MOST_INPUTS]
        if len(chosen) < len(texts):
            self._gap(Stage.PROCESSOR, f"The server is sent at most {_MOST_INPUTS} inputs, and none with images.")
        return map(self._request, chosen)

    def _chats(self) -> Iterator[ServerRequest]:
        with contextlib.suppress(encoding.ChatRefused):
            yield self._request(self._chat("server: tools", tools=_TOOLS))
        with contextlib.suppress(encoding.ChatRefused):
            for name, value in self._switches():
                yield self._request(self._chat(f"server: {name}", chat_template_kwargs={name: value}))
            yield self._with_parts()

    def _with_parts(self) -> ServerRequest:
        """Return a chat with two text parts. A template that takes only strings does not say how to join them."""
        parts = [{"type": "text", "text": text} for text in _PARTS]
        chat = self._chat("server: content parts", messages=[{"role": "user", "content": parts}])
        rendered = chat if self._renderer is not self._tokenizer else encoding.with_text_joined(chat, self._frontend)
        request = replace(self._request(rendered), body=self._request_body(chat))
        for joint in ("\n", " ", "", "\n\n"):
            request.ids += self._request(replace(chat, messages=[{"role": "user", "content": joint.join(_PARTS)}])).ids
        return request

    def _switches(self) -> Iterator[tuple[str, bool]]:
        """Yield the template's variables that change the prompt, such as `enable_thinking`, with a value that does."""
        plain = self._text(self._chat(""))
        for name in dict.fromkeys(_SWITCH.findall(str(self._renderer.chat_template))):
            changes = (v for v in (False, True) if self._text(self._chat("", chat_template_kwargs={name: v})) != plain)
            yield from ((name, value) for value in [*changes][:1])

    def _defaults_and_adapters(self) -> Iterator[ServerRequest]:
        request, folder = self._request(self._chat("server: defaults")), self._options.generation_config
        given = (_generation_config(folder) if folder else {}) | self._options.sampling
        defaults = {name: neutral if given.get(name) is None else given[name] for name, neutral in _NEUTRAL.items()}
        yield replace(request, defaults=defaults, body={"messages": _ASK, "max_tokens": 1})
        for adapter in dict.fromkeys(filter(None, (p.adapter for p in self._plan.inputs))):
            yield replace(request, name=f"server: adapter {adapter}", adapter=adapter)

    def _replies(self) -> Iterator[ServerRequest]:
        options, chat = self._options, self._chat("server: reply")
        reasoning = _REASONING if options.reasoning_parser else ""
        plain = self._forced(chat, Message(content=_CONTENT, reasoning=reasoning))
        if reasoning and plain is None:
            reason = "the chat template does not render an assistant's reasoning after its own prompt"
            self._gap(Stage.OUTPUT, f'The reasoning parser "{options.reasoning_parser}" was not checked: {reason}.')
            plain, reasoning = self._forced(chat, Message(content=_CONTENT)), ""
        yield plain or self._forcing(chat, _CONTENT)
        for name, value in self._switches() if reasoning else ():
            quiet = self._chat(f"server: reply without {name}", chat_template_kwargs={name: value})
            if "think" in name and not value and (request := self._forced(quiet, Message(content=_CONTENT))):
                yield request
        if options.tool_parser and options.takes_tools:
            calls = [ToolCall(name="book", arguments=json.dumps(arguments)) for arguments in _ARGUMENTS]
            chat = self._chat("server: tool call", tools=_TOOLS)
            # Some templates refuse two calls in one message, or leave out the reasoning before a call.
            choices = (
                Message(tool_calls=some, reasoning=why) for why in (reasoning, "") for some in (calls, calls[:1])
            )
            if request := next(filter(None, (self._forced(chat, message) for message in choices)), None):
                yield replace(request, markup=plain.markup if plain else "")
            else:
                reason = "the chat template does not render an assistant's tool calls after its own prompt"
                self._gap(Stage.OUTPUT, f'The tool parser "{options.tool_parser}" was not checked: {reason}.')

    def _forced(self, chat: PlannedInput, message: Message) -> ServerRequest | None:
        """Return a request that forces `message`, or None unless the template renders all of it after the prompt."""
        turn: dict[str, Any] = {"role": "assistant", "content": message.content}
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        for number, call in enumerate(message.tool_calls):
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            turn.setdefault("tool_calls", []).append(
                {"id": f"call1234{number}", "type": "function", "function": function}
            )
        try:
            prompt = self._text(chat)
            whole = encoding.text_of(replace(chat, messages=[*_ASK, turn]), self._frontend, self._multimodal, False)
            text = self._until_end(whole[len(prompt) :])
        except encoding.ChatRefused:
            return None
        complete = (
            message.content in text and message.reasoning in text and text.count("days") >= len(message.tool_calls)
        )
        if not whole.startswith(prompt) or not complete:
            return None
        request = replace(self._forcing(chat, text), expected=message)
        if message.content and not self._options.reasoning_parser:
            request.markup = self._tokenizer.decode(request.forced, skip_special_tokens=True).partition(_CONTENT)[0]
        return request

    def _forcing(self, chat: PlannedInput, text: str) -> ServerRequest:
        request, ends = self._request(chat), self._end_tokens()
        forced = list(self._tokenizer(text, add_special_tokens=False)["input_ids"])
        if not ends:
            return replace(request, forced=forced, forced_text=text, body=request.body | {"max_tokens": len(forced)})
        forced += [] if forced[-1] in ends else ends[:1]
        body = request.body | {"max_tokens": len(forced) + _SPARE_TOKENS}
        return replace(request, forced=forced, forced_text=text, body=body)

    def _until_end(self, text: str) -> str:
        """Cut a rendered turn after its first end token. If it has none, drop whatever else closes it."""
        ends = [text.index(end) + len(end) for end in map(self._tokenizer.decode, self._end_tokens()) if end in text]
        if ends:
            return text[: min(ends)]
        turn = {"role": "assistant", "content": _CONTENT}
        plain = encoding.text_of(self._chat("", messages=[*_ASK, turn]), self._frontend, self._multimodal, False)
        return text.removesuffix(plain.rpartition(_CONTENT)[2])

    def _end_tokens(self) -> list[int]:
        return [*token_ids(self._tokenizer.eos_token_id), *token_ids(self._generation.get("eos_token_id"))]

    def _chat(self, name: str, **fields: Any) -> PlannedInput:
        chat = PlannedInput(**{"name": name, "messages": _ASK, **fields})
        return replace(chat, chat_template_kwargs=self._defaults | chat.chat_template_kwargs)

    def _text(self, planned: PlannedInput) -> str:
        return encoding.text_of(planned, self._frontend, self._multimodal)

    def _request(self, planned: PlannedInput) -> ServerRequest:
        return ServerRequest(
            name=planned.name,
            body=self._request_body(planned),
            ids=[planned.ids or encoding.token_ids(planned, self._frontend, self._multimodal)],
            text=self._text(planned),
            file_ids=planned.file_ids or encoding.file_ids(planned, self._frontend, self._multimodal),
        )

    def _request_body(self, planned: PlannedInput) -> dict[str, Any]:
        # The server must add its default variables by itself.
        own = {k: v for k, v in planned.chat_template_kwargs.items() if (k, v) not in [*self._defaults.items()]}
        body = (
            chat_request(replace(planned, chat_template_kwargs=own)) if planned.messages else {"prompt": planned.prompt}
        )
        return body | {"max_tokens": 1, "temperature": 0}

    def _fits(self, request: ServerRequest) -> bool:
        length, most = len(request.ids[0]) + request.body["max_tokens"], self._plan.max_positions
        if most and length + _MARGIN > most:
            stage = Stage.OUTPUT if request.forced else Stage.PROCESSOR
            self._gap(stage, f'"{request.name}" was not sent: it has {length} tokens, and the context {most}.')
            return False
        return True

    def _gap(self, stage: Stage, reason: str) -> None:
        self._gaps.append(Gap(stage=stage, reason=reason))


def _generation_config(folder: str) -> dict[str, Any]:
    """Return a folder's generation settings. Without their own file, transformers takes them from the config."""
    for name in ("generation_config.json", "config.json"):
        with contextlib.suppress(ValueError):
            return read_json(Path(folder, name))
    return {}
