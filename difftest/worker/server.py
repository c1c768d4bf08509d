"""Run an engine's OpenAI-compatible server on loopback, in a child of the session, and send it requests."""

from __future__ import annotations

import importlib
import os
import secrets
import socket
import time
import traceback
from dataclasses import replace
from pathlib import Path

from difftest.engines.base import Adapter
from difftest.engines.command import received_file
from difftest.engines.openai_client import Client, Refused
from difftest.errors import CouldNotTest
from difftest.observe import crash
from difftest.trace import records
from difftest.trace.capture import Launch
from difftest.trace.server import Received, ServerExchange, ServerRequest

_HOST = "127.0.0.1"
_AT_ONCE = 32


class Server:
    """A server that answers. The session's supervisor ends it."""

    def __init__(self, adapter: type[Adapter], launch: Launch) -> None:
        self._engine = importlib.import_module(f"{adapter.__module__.rpartition('.')[0]}.server")
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        # Other users of the machine can reach loopback, and SGLang's forcing runs code that a request carries.
        address = {"host": _HOST, "port": port, "api_key": (key := secrets.token_hex(16))}
        # A server needs the main thread, for its signals.
        if (child := os.fork()) == 0:
            try:
                with crash.reported():
                    adapter(replace(launch, server=(launch.server or {}) | address))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._child, self._client = child, Client(f"http://{_HOST}:{port}/v1", key, None)
        self._model = self._wait_for_model()

    def send(self, file: Path) -> None:
        """Send the requests in `file`, and write it again with the replies."""
        exchange = records.read(file, ServerExchange)
        indices = {request.name: index for index, request in enumerate(exchange.requests)}

        def extra(request: ServerRequest) -> dict[str, object]:
            model = self._engine.model_name(self._model, request.adapter) if request.adapter else self._model
            return {"model": model, **self._engine.request_fields(indices[request.name], request.forced)}

        self._client.send_all(exchange.requests, extra, _AT_ONCE)
        self._require_running()
        for index, request in enumerate(exchange.requests):
            if request.reply is not None and received_file(index).exists():
                request.reply.received = records.read(received_file(index), Received)
        records.write(file, exchange)

    def _wait_for_model(self) -> str:
        """Return the name under which the model is served, once it is. The driver enforces the time limit."""
        while True:
            self._require_running()
            try:
                return str(self._client.models()[0]["id"])
            except Refused as error:
                if error.status not in (0, 503):
                    raise
            time.sleep(0.1)

    def _require_running(self) -> None:
        if os.waitpid(self._child, os.WNOHANG)[0]:
            raise CouldNotTest("The server exited.")
