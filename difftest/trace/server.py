"""The requests that difftest sends to an OpenAI-compatible server, and its replies."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from difftest.findings import Gap

TAG = "difftest_request"
"""The extra parameter that gives the server's hook a request's index."""
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
"""The parameters that are read from a request as it leaves the frontend."""


@dataclass(kw_only=True)
class ToolCall:
    name: str = ""
    arguments: str = ""
    """JSON text, as in the API."""
    id: str = ""


@dataclass(kw_only=True)
class Message:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(kw_only=True)
class ServerOptions:
    """What a server's arguments say about its replies."""

    forces: bool = False
    """Whether difftest started the server, and so can force a reply and see a request's sampling parameters."""
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    takes_tools: bool = True
    generation_config: str | None = None
    """The folder whose generation_config.json gives the defaults. None if the server is told to use none."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """The defaults that the arguments set."""
    speculates: bool = False


@dataclass(kw_only=True)
class Received:
    """What the server's frontend passed on to its engine."""

    sampling: dict[str, float] = field(default_factory=dict)
    adapter: str | None = None
    """The adapter that the engine will run, whatever name the request still carries."""


@dataclass(kw_only=True)
class ServerReply:
    status: int = 0
    """The HTTP status, or 0 if there was no answer."""
    error: str | None = None
    prompt_ids: list[int] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_text: str | None = None
    """The decoded `prompt_ids`, if they differ from the reference's."""
    tokens: list[int] | None = None
    message: Message = field(default_factory=Message)
    finish_reason: str | None = None
    received: Received | None = None


@dataclass(kw_only=True)
class ServerRequest:
    name: str
    body: dict[str, Any]
    """A chat if it has ``messages``, and otherwise a completion."""
    ids: list[list[int]] = field(default_factory=list)
    """Each right prompt, the reference's own first. There are several if the joining of parts is left open."""
    text: str = ""
    file_ids: list[int] | None = None
    """The ids that tokenizer.json alone gives."""
    forced: list[int] = field(default_factory=list)
    forced_text: str = ""
    expected: Message | None = None
    """The message that the chat template rendered as `forced`. None if the reply is only compared with its stream."""
    markup: str = ""
    """What the template puts before any content. It may stay in the content, unless a parser is meant to take it."""
    defaults: dict[str, float] = field(default_factory=dict)
    """The sampling parameters that the request must get, though it gives none."""
    parameters: dict[str, float] = field(default_factory=dict)
    """The sampling parameters in its body, if they must be seen to arrive."""
    adapter: str | None = None
    reply: ServerReply | None = None
    streamed: ServerReply | None = None

    @property
    def limit(self) -> int:
        """The most tokens that the reply may have."""
        return int(self.body.get("max_completion_tokens") or self.body["max_tokens"])


@dataclass(kw_only=True)
class ServerExchange:
    """One server's requests, with their replies once they have been sent."""

    options: ServerOptions = field(default_factory=ServerOptions)
    requests: list[ServerRequest] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    failure: str | None = None
