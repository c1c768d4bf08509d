"""The reference's jobs for a server, and the requests whose prompts and parameters are checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.engines.hf import encoding
from difftest.findings import Stage
from difftest.reference.jobs import reference_in
from difftest.reference.server.chats import ASK, TOOLS, Chats, call_of, generation_config
from difftest.reference.server.replies import Replies
from difftest.trace import records
from difftest.trace.plan import CONTEXT_MARGIN, Plan, PlannedInput
from difftest.trace.server import ServerExchange, ServerOptions, ServerRequest

_MOST_INPUTS = 32
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_CHOSEN = {"temperature": 0.65, "top_k": 7, "top_p": 0.85, "min_p": 0.0, "repetition_penalty": 1.15}
_FURTHER = {"presence_penalty": 0.25, "frequency_penalty": 0.5, "seed": 7}
_UNLESS_SPECULATING = {"min_p": 0.05, "logit_bias": 1.5}
"""vLLM refuses these while it speculates."""
_PARTS = ("Plan a trip.", "Be brief.")
_CALL = call_of(0, "book", {"to": "Cap é", "days": 3})
_RESULT = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "Booked."},
]


def plan(folder: str, out: str, options: dict[str, Any]) -> None:
    """Write the requests for a server with these `ServerOptions` to `out`."""
    planned = records.read(Path(folder, "plan.json"), Plan)
    planner = _Planner(Chats(reference_in(folder), planned), planned, records.build(ServerOptions, options))
    records.write(Path(out), planner.exchange())


def decode(folder: str, prompts: list[list[int]]) -> list[str]:
    tokenizer = reference_in(folder).frontend.tokenizer
    return [tokenizer.decode([token for token in ids if 0 <= token < len(tokenizer)]) for ids in prompts]


class _Planner:
    def __init__(self, chats: Chats, plan: Plan, options: ServerOptions) -> None:
        self._chats, self._plan, self._options = chats, plan, options
        folder = options.generation_config
        self._given = (generation_config(folder) if folder else {}) | options.sampling

    def exchange(self) -> ServerExchange:
        chats, options = self._chats, self._options
        requests = [*self._inputs()] if chats.tokenizer is not None else []
        if chats.tokenizer is not None and options.forces:
            requests += [*self._parameters(), Replies(chats, options).completion()]
        if chats.tokenizer is None or chats.renderer is None:
            chats.gap(Stage.OUTPUT, "The server's chats, parsers and sampling defaults need a chat template.")
        else:
            requests += self._prompts()
            requests += [self._defaults(), *Replies(chats, options).requests()] if options.forces else []
        if not options.takes_tools and any("tools" in request.body for request in requests):
            chats.gap(Stage.PROCESSOR, "Without --enable-auto-tool-choice, the server takes no chat with tools.")
            requests = [request for request in requests if "tools" not in request.body]
        return ServerExchange(options=options, requests=[*filter(self._fits, requests)], gaps=chats.gaps)

    def _inputs(self) -> Iterator[ServerRequest]:
        texts = [p for p in self._plan.inputs if (p.messages or p.prompt is not None) and not p.derived]
        chosen = [planned for planned in texts if not planned.media][:_MOST_INPUTS]
        if len(chosen) < len(texts):
            self._chats.gap(Stage.PROCESSOR, f"The server is sent at most {_MOST_INPUTS} inputs, and only text.")
        return map(self._chats.request, chosen)

    def _prompts(self) -> Iterator[ServerRequest]:
        chats = self._chats
        planned = [chats.chat("tools", tools=TOOLS), chats.chat("tool result", tools=TOOLS, messages=[*ASK, *_RESULT])]
        planned += [chats.chat(name, chat_template_kwargs={name: value}) for name, value in chats.switches()]
        for chat in planned:
            with contextlib.suppress(encoding.ChatRefused):
                yield chats.request(chat)
        with contextlib.suppress(encoding.ChatRefused):
            yield self._with_parts()

    def _with_parts(self) -> ServerRequest:
        """Return a chat with two text parts. A template that takes only strings does not say how to join them."""
        chats, parts = self._chats, [{"type": "text", "text": text} for text in _PARTS]
        chat = chats.chat("content parts", messages=[{"role": "user", "content": parts}])
        rendered = chat if chats.renderer is not chats.tokenizer else encoding.with_text_joined(chat, chats.frontend)
        request = replace(chats.request(rendered), body=chats.body(chat))
        for joint in ("\n", " ", "", "\n\n"):
            request.ids += chats.request(replace(chat, messages=[{"role": "user", "content": joint.join(_PARTS)}])).ids
        return request

    def _parameters(self) -> Iterator[ServerRequest]:
        """Yield, for each endpoint, requests with sampling parameters of their own and one for each adapter."""
        endpoints = [PlannedInput(name="server: completion", prompt=_PARTS[0])]
        endpoints += [self._chats.chat("chat")] if self._chats.renderer is not None else []
        every = _CHOSEN | _FURTHER | ({} if self._options.speculates else _UNLESS_SPECULATING)
        for request in map(self._chats.request, endpoints):
            # A temperature of 0 is lost by a server that takes any false value for a missing one.
            for name, own in (("parameters", every), ("temperature 0", _CHOSEN | {"temperature": 0})):
                bias = {"logit_bias": {"0": own["logit_bias"]}} if "logit_bias" in own else {}
                body = request.body | own | bias
                yield replace(request, name=f"{request.name} with {name}", body=body, parameters=own)
            for adapter in (adapter.name for adapter in self._plan.adapters):
                yield replace(request, name=f"{request.name} for adapter {adapter}", adapter=adapter)

    def _defaults(self) -> ServerRequest:
        request, given = self._chats.request(self._chats.chat("defaults")), self._given
        defaults = {name: neutral if given.get(name) is None else given[name] for name, neutral in _NEUTRAL.items()}
        return replace(request, defaults=defaults, body={"messages": ASK, "max_tokens": 1})

    def _fits(self, request: ServerRequest) -> bool:
        length, most = len(request.ids[0]) + request.body["max_tokens"], self._plan.max_positions
        if most and length + CONTEXT_MARGIN > most:
            stage = Stage.OUTPUT if request.forced else Stage.PROCESSOR
            self._chats.gap(stage, f'"{request.name}" was not sent: it has {length} tokens, and the context {most}.')
            return False
        if isinstance(cap := self._given.get("max_new_tokens"), int) and len(request.forced) > cap:
            reason = f"its reply has {len(request.forced)} tokens, and max_new_tokens is {cap}"
            self._chats.gap(Stage.OUTPUT, f'"{request.name}" was not sent: {reason}.')
            return False
        return True
