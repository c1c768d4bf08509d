"""A client of an OpenAI-compatible server. It uses only the standard library, which every interpreter has."""

from __future__ import annotations

import json
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from difftest.errors import CouldNotTest
from difftest.observe import progress
from difftest.trace.server import ServerReply, ServerRequest, ToolCall

_MAX_ERROR, _MAX_BYTES = 400, 64 << 20
_IDS = {"return_token_ids": True}


class Refused(CouldNotTest):
    """The server answered with an error, or, with the status 0, not at all."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(" ".join(text.split())[:_MAX_ERROR])
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any, **more: Any) -> None:
        """Refuse, since the API key would go along to wherever the server points."""


class Client:
    def __init__(self, url: str, key: str | None, timeout: float | None) -> None:
        """`url` is the base that OpenAI's clients take, such as ``http://127.0.0.1:8000/v1``."""
        self._url, self._timeout = url, timeout
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if local else None))

    def models(self) -> list[dict[str, Any]]:
        listed = self.call("models").get("data")
        return [model for model in listed if isinstance(model, dict) and "id" in model] if listed else []

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return _decoded(self._read(path, body))

    def complete(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Ask for token ids too, which both engines can give. Another server may refuse the unknown field."""
        try:
            return self.call(path, body | _IDS)
        except Refused as error:
            if error.status not in (400, 422) or not any(name in str(error) for name in _IDS):
                raise
        return self.call(path, body)

    def send_all(self, requests: Iterable[ServerRequest], extra: Callable[[ServerRequest], Any], at_once: int) -> None:
        """Fill in each request's `reply`, and for a forced one also `streamed`. `extra` gives more of its body."""

        def send(request: ServerRequest, stream: bool) -> None:
            setattr(request, "streamed" if stream else "reply", self._reply(request.body | extra(request), stream))

        requests = sorted(requests, key=lambda request: -len(request.forced))  # the short ones then run beside the long
        with ThreadPoolExecutor(at_once) as pool:
            both = [(request, stream) for request in requests for stream in (False, True)[: 1 + bool(request.forced)]]
            for sent in progress.counted("sending requests", [pool.submit(send, *pair) for pair in both], len(both)):
                sent.result()

    def _reply(self, body: dict[str, Any], stream: bool) -> ServerReply:
        path, reply = "chat/completions" if "messages" in body else "completions", ServerReply(status=200)
        try:
            if stream:
                events = [
                    line[5:].strip()
                    for line in self._read(path, body | {"stream": True}).split("\n")
                    if line.startswith("data:")
                ]
                for event in (event for event in events if event != "[DONE]"):
                    _add(reply, _decoded(event))
            else:
                _add(reply, self.complete(path, body))
        except Refused as error:
            reply.status, reply.error = error.status, str(error)
        except (AttributeError, TypeError, LookupError) as error:
            reply.error = f"The reply is not laid out as in OpenAI's API ({type(error).__name__}: {error})."
        return reply

    def _read(self, path: str, body: dict[str, Any] | None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{path}", data, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return str(response.read(_MAX_BYTES).decode(errors="replace"))
        except urllib.error.HTTPError as error:
            with error:
                text = error.read(10 * _MAX_ERROR).decode(errors="replace")
            raise Refused(error.code, f"HTTP {error.code}: {text or error.reason}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise Refused(0, f"No answer: {getattr(error, 'reason', error)}") from None


def _decoded(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    # A stream has already sent its status when it fails.
    if not isinstance(content, dict) or content.get("error"):
        raise Refused(200, f"Not a reply of OpenAI's API: {text}")
    return content


def _add(reply: ServerReply, content: dict[str, Any]) -> None:
    """Add a whole reply, or one event of a stream, in the way that OpenAI's client assembles it."""
    usage = content.get("usage") or {}
    reply.prompt_tokens = usage.get("prompt_tokens") or reply.prompt_tokens
    reply.completion_tokens = usage.get("completion_tokens", reply.completion_tokens)
    for choice in (content.get("choices") or [])[:1]:
        reply.prompt_ids = content.get("prompt_token_ids") or choice.get("prompt_token_ids") or reply.prompt_ids
        reply.tokens = generated_ids(choice)
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        part, message = choice.get("message") or choice.get("delta") or {}, reply.message
        message.content += part.get("content") or choice.get("text") or ""
        message.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
        for call in part.get("tool_calls") or ():
            index = (call.get("index") or 0) if "delta" in choice else len(message.tool_calls)
            message.tool_calls += [ToolCall() for _ in range(len(message.tool_calls), min(index, 99) + 1)]
            whole, function = message.tool_calls[index], call.get("function") or {}
            whole.id = call.get("id") or whole.id
            whole.name += function.get("name") or ""
            whole.arguments += function.get("arguments") or ""


def generated_ids(choice: dict[str, Any]) -> list[int] | None:
    found: list[int] | None = choice.get("token_ids") or choice.get("response_token_ids")
    return found
