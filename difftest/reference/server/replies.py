"""Plan the forced replies. The chat template renders a message as text, and the server must parse it back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from difftest.engines.hf.encoding import ChatRefused
from difftest.engines.sampling import token_ids
from difftest.findings import Stage
from difftest.reference.server.chats import ASK, TOOLS, Chats, call_of, tool
from difftest.trace.plan import PlannedInput
from difftest.trace.server import Message, ServerOptions, ServerRequest, ToolCall

_SPARE_TOKENS = 2
"""A forced reply may run this far past its end token, so that it stops because of that token and not its length."""
_CONTENT, _REASONING = "Go north, café 🙂.", "It is near."
_STOP = "rth, ca"
"""It spans tokens, so a stream has to hold text back."""
_ARGUMENTS = ({"to": 'Le "Cap" é', "days": 3, "solo": True, "via": ["a", "b"]}, {"days": 1, "to": "21"})
_TWO_TOOLS = ("stay", "go")


class Replies:
    def __init__(self, chats: Chats, options: ServerOptions) -> None:
        self._chats, self._options, self._tokenizer = chats, options, chats.tokenizer
        self._ends = [*token_ids(self._tokenizer.eos_token_id), *token_ids(chats.generation.get("eos_token_id"))]

    def completion(self) -> ServerRequest:
        request = self._forcing(PlannedInput(name="server: completion's text", prompt="Plan a trip."), _CONTENT)
        return replace(
            request, expected=Message(content=self._tokenizer.decode(request.forced, skip_special_tokens=True))
        )

    def requests(self) -> Iterator[ServerRequest]:
        options, chat = self._options, self._chats.chat("reply")
        reasoning = _REASONING if options.reasoning_parser else ""
        plain = self._forced(chat, Message(content=_CONTENT, reasoning=reasoning))
        if reasoning and plain is None:
            self._unrendered(f'reasoning parser "{options.reasoning_parser}"', "reasoning")
            plain, reasoning = self._forced(chat, Message(content=_CONTENT)), ""
        plain = plain or self._forcing(chat, _CONTENT)
        yield plain
        yield from self._cut_short(plain)
        for name, value in self._chats.switches() if reasoning else ():
            quiet = self._chats.chat(f"reply without {name}", chat_template_kwargs={name: value})
            if "think" in name and not value and (request := self._forced(quiet, Message(content=_CONTENT))):
                yield request
        if options.tool_parser and options.takes_tools:
            yield from self._with_tools(reasoning, plain.markup)

    def _cut_short(self, whole: ServerRequest) -> Iterator[ServerRequest]:
        """Yield the same reply ended by a stop string, and by its length just before the end token."""
        expected = whole.expected and replace(whole.expected, content=_CONTENT.partition(_STOP)[0])
        yield replace(whole, name="server: stop string", body=whole.body | {"stop": [_STOP]}, expected=expected)
        for key in ("max_tokens", "max_completion_tokens") if self._ends else ():
            body = whole.body | {key: len(whole.forced) - 1}
            yield replace(whole, name=f"server: {key}", body=body, forced=whole.forced[:-1])

    def _with_tools(self, reasoning: str, markup: str) -> Iterator[ServerRequest]:
        calls = [ToolCall(name="book", arguments=json.dumps(arguments)) for arguments in _ARGUMENTS]
        others = [ToolCall(name=name, arguments='{"days": 1}') for name in _TWO_TOOLS]
        tools = {"text and tool call": [tool(name, days="integer") for name in _TWO_TOOLS]}
        # Some templates refuse two calls in one message, or leave out the reasoning or the text before a call.
        choices = {
            "tool call": [Message(tool_calls=calls), Message(tool_calls=calls[:1])],
            "text and tool call": [Message(content=_CONTENT, tool_calls=some) for some in (others, others[1:])],
            "no tool call": [Message(content=_CONTENT)],
        }
        for name, messages in choices.items():
            chat = self._chats.chat(name, tools=tools.get(name, TOOLS))
            tried = (self._forced(chat, replace(m, reasoning=why)) for why in (reasoning, "") for m in messages)
            if request := next(filter(None, tried), None):
                yield replace(request, markup=request.markup or markup)
            elif name == "tool call":
                self._unrendered(f'tool parser "{self._options.tool_parser}"', "tool calls")
                return

    def _unrendered(self, parser: str, what: str) -> None:
        reason = f"the chat template does not render an assistant's {what} after its own prompt"
        self._chats.gap(Stage.OUTPUT, f"The {parser} was not checked: {reason}.")

    def _forced(self, chat: PlannedInput, message: Message) -> ServerRequest | None:
        """Return a request that forces `message`, or None unless the template renders all of it after the prompt."""
        # Most templates take a call's arguments as a mapping, and some as JSON text.
        if not (text := self._rendered(chat, message, json.loads) or self._rendered(chat, message, str)):
            return None
        request = replace(self._forcing(chat, text), expected=message)
        if message.content and not self._options.reasoning_parser:
            request.markup = self._tokenizer.decode(request.forced, skip_special_tokens=True).partition(_CONTENT)[0]
        return request

    def _rendered(self, chat: PlannedInput, message: Message, arguments: Callable[[str], Any]) -> str | None:
        turn: dict[str, Any] = {"role": "assistant", "content": message.content}
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            turn["tool_calls"] = [call_of(n, c.name, arguments(c.arguments)) for n, c in enumerate(message.tool_calls)]
        try:
            prompt, whole = self._chats.text(chat), self._chats.text(replace(chat, messages=[*ASK, turn]), False)
            text = self._until_end(whole[len(prompt) :])
        except ChatRefused:
            return None
        # A template that expects text prints a mapping as Python's repr, which no model was trained to write.
        has_calls = text.count("days") >= len(message.tool_calls) and "'days'" not in text
        # A model writes nothing after its calls, though a template may put the content there.
        complete = has_calls and message.content in text.partition("days")[0] and message.reasoning in text
        return text if complete and whole.startswith(prompt) else None

    def _forcing(self, chat: PlannedInput, text: str) -> ServerRequest:
        request = self._chats.request(chat)
        forced = list(self._tokenizer(text, add_special_tokens=False)["input_ids"])
        forced += [] if forced[-1] in self._ends else self._ends[:1]
        body = request.body | {"max_tokens": len(forced) + _SPARE_TOKENS * bool(self._ends)}
        return replace(request, forced=forced, forced_text=text, body=body)

    def _until_end(self, text: str) -> str:
        """Cut a rendered turn after its first end token. If it has none, drop whatever else closes it."""
        if ends := [text.index(end) + len(end) for end in map(self._tokenizer.decode, self._ends) if end in text]:
            return text[: min(ends)]
        turn = {"role": "assistant", "content": _CONTENT}
        plain = self._chats.text(self._chats.chat("", messages=[*ASK, turn]), False)
        return text.removesuffix(plain.rpartition(_CONTENT)[2])
