"""Parse a launch line with SGLang's parser, and run SGLang's server."""

from __future__ import annotations

import argparse
import json
import os
import re
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.base import preload_modules
from difftest.engines.command import PLACEHOLDER, given_options, note_received, sampling_of
from difftest.engines.sglang import plugin
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.server import TAG

_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
_OTHER_SERVERS = ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT", "EXA_API_KEY")
_NO_TOP_K = 1 << 30
_SERVER_ONLY = re.compile(
    r"enable_(response_store|cache_report|strict_thinking|streaming_session)|warmups|completion_template|asr_\w+"
    r"|trust_request_chat_template|file_storage_path|return_(in|out)put_ids|sampling_defaults|allow_auto_truncate"
    r"|preferred_sampling_params|stream_response_default_include_usage|constrained_json_\w+"
)
"""`Engine` takes every option, but these concern only the server's clients."""


def preload() -> None:
    preload_modules("sglang.srt.entrypoints.http_server")


def parse(words: list[str], config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return a line's options as JSON, and which of them and of the setup's own `names` are for the server."""
    plugin.register()
    with private_api("the command line", "sglang"):  # `prepare_server_args` does not tell an option from its default
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs
        from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    load_plugins()  # they may add choices
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(prog="sglang serve"))
    merged = ConfigArgumentMerger(parser).merge_config_with_args
    line = ["--model-path", PLACEHOLDER, *words]
    args = given_options("sglang", parser, lambda given: parser.parse_args(merged(given)), line, config)
    server_only = [*filter(_SERVER_ONLY.fullmatch, (*args, *names))]
    return {"args": json.loads(json.dumps(args, default=str)), "server_only": server_only, "cpu_route": on_cpu_route()}


def run(launch: Launch, arguments: dict[str, Any]) -> None:
    """Serve until the process is killed."""
    for name in _OTHER_SERVERS:
        os.environ.pop(name, None)
    with private_api("the server", "sglang"):  # no public hook sees the parameters that a request ends up with
        from sglang.launch_server import run_server
        from sglang.srt.managers.tokenizer_manager import TokenizerManager
        from sglang.srt.server_args import ServerArgs

        wrap(TokenizerManager, "_create_tokenized_object", _create_tokenized_object)
    # The warm-up waits a second before it starts, and the first request does the same work.
    ours = {"enable_custom_logit_processor": True, "skip_server_warmup": True}
    run_server(ServerArgs(**arguments | ours | (launch.server or {})))


def model_name(base: str, adapter: str) -> str:
    return f"{base}:{adapter}"


def request_fields(index: int, forced: list[int]) -> dict[str, Any]:
    from difftest.engines.sglang.hooks import Forcing

    forcing = {"custom_logit_processor": Forcing.to_str()} if forced else {}
    return {"custom_params": {TAG: index, "forced": forced}, **forcing}


def _create_tokenized_object(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(manager, *args, **kwargs)
    parameters = request.sampling_params
    if TAG in (custom := parameters.custom_params or {}):
        sampling = sampling_of(parameters, parameters.sampling_seed)
        sampling["top_k"] %= _NO_TOP_K
        # The scheduler goes by an adapter's id, and never reads its name.
        names = {known.lora_id: name for name, known in manager.lora_ref_cache.items()} if request.lora_id else {}
        note_received(custom[TAG], sampling, names.get(request.lora_id, request.lora_id))
        for name in _GRAMMARS if custom["forced"] else ():
            setattr(parameters, name, None)
    return request
