"""With a `command`, also start the engine's OpenAI-compatible server, and send it requests whose answers are known."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.checkpoint.overlay import small_files
from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.judge import Evidence
from difftest.runner import commands
from difftest.runner.extra.base import ExtraRun
from difftest.runner.reference_client import ReferenceClient
from difftest.trace import records
from difftest.trace.capture import Capture, Launch
from difftest.trace.server import ServerExchange, ServerOptions

_JOBS = "difftest.reference.server.jobs"
_CHECKED = {
    *("tool_call_parser", "tool_parser_plugin", "enable_auto_tool_choice", "reasoning_parser"),
    *("reasoning_parser_plugin", "default_chat_template_kwargs", "chat_template_content_format", "sampling_defaults"),
    "lora_modules",
}
"""The arguments that only the server takes, and whose effect its requests show."""


class ServerRun(ExtraRun):
    captures = 0

    def before(self, launch: Launch) -> Launch:
        self._launch = launch
        return launch

    def after(self, evidence: Evidence, capture: Capture) -> None:
        if evidence.capture_crashed:
            return
        if evidence.plan.task != "generate":
            reason = f'The server was not started: its endpoints for the task "{evidence.plan.task}" are not checked.'
            evidence.replay.gaps.append(Gap(stage=Stage.OUTPUT, reason=reason))
            return
        file = self.folder / "server.json"
        try:
            options = replace(_options(self.setup, self.reference), speculates=evidence.speculation is not None)
            evidence.server = planned(self.reference, options, file)
            if evidence.server.requests:
                evidence.server = self._send(evidence.server, file)
        except CouldNotTest as error:
            evidence.server = ServerExchange(failure=str(error))
        evidence.server.gaps += _unchecked(self.setup)

    def _send(self, exchange: ServerExchange, file: Path) -> ServerExchange:
        launch, plan = self._launch, self.reference.plan
        longest = max(len(ids) + request.body["max_tokens"] for request in exchange.requests for ids in request.ids)
        # Twice as long, since a server that renders a chat wrongly may make it longer.
        length = int(min(plan.max_positions or math.inf, max(launch.max_length, 2 * longest)))
        server = {name: value for name, value in self.setup.args.items() if name in _server_only(self.setup)}
        room: dict[str, Any] = {"max_length": length, "max_batch": 16, "pool_tokens": None}
        if not self.setup.argument("context_length"):  # otherwise the cache already holds the longest request
            room["cache_bytes"] = launch.cache_bytes * math.ceil(length / launch.max_length)
        with self.start(replace(launch, served=True, server=server, **room), "server") as engine:
            engine.call("ask_server", file=file)
        # An engine that dies makes its server answer with errors, which say nothing about the server.
        if crash := engine.crash or Capture(engine.root).crash():
            raise CouldNotTest(f"{crash.exception} ({crash.frame})" if crash.frame else crash.exception)
        return with_texts(self.reference, records.read(file, ServerExchange))


def planned(reference: ReferenceClient, options: ServerOptions, file: Path) -> ServerExchange:
    """Have the reference write a server's requests to `file`, and return them."""
    reference.call(f"{_JOBS}:plan", folder=reference.scratch, out=file, options=asdict(options))
    return records.read(file, ServerExchange)


def with_texts(reference: ReferenceClient, exchange: ServerExchange) -> ServerExchange:
    """Decode the prompts that differ from the reference's, so that the judge can show how."""
    other = [r.reply for r in exchange.requests if r.reply and r.reply.prompt_ids and r.reply.prompt_ids not in r.ids]
    if other:
        texts = reference.call(f"{_JOBS}:decode", folder=reference.scratch, prompts=[r.prompt_ids for r in other])
        for reply, text in zip(other, texts, strict=True):
            reply.prompt_text = text
    return exchange


def _server_only(setup: Setup) -> tuple[str, ...]:
    return (setup.command and setup.command.server_only) or ()


def _options(setup: Setup, reference: ReferenceClient) -> ServerOptions:
    args = setup.args
    source = args.get("generation_config") or ("vllm" if args.get("sampling_defaults") == "openai" else "auto")
    own = args.get("hf_config_path") or str(reference.checkpoint)
    return ServerOptions(
        forces=True,
        tool_parser=args.get("tool_call_parser"),
        reasoning_parser=args.get("reasoning_parser")
        or args.get("structured_outputs_config", {}).get("reasoning_parser"),
        takes_tools=setup.engine != "vllm" or bool(args.get("enable_auto_tool_choice")),
        generation_config=None if source == "vllm" else str(small_files(own if source == "auto" else source)),
        sampling=args.get("override_generation_config") or {},
    )


def _unchecked(setup: Setup) -> list[Gap]:
    lines = commands.overridden_in_words(setup)
    gaps = [Gap(stage=Stage.LOAD, reason=f"difftest overrode the command's {line}.") for line in lines]
    if names := [name for name in _server_only(setup) if name not in _CHECKED]:
        reason = f"Only the server was started with {', '.join(names)}, and no request checks the effect."
        gaps.append(Gap(stage=Stage.OUTPUT, reason=reason))
    return gaps
