"""Parse a `vllm serve` line with vLLM's parser, and run vLLM's server."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import json
import os
from functools import partial
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.base import check_arguments, preload_modules
from difftest.engines.command import PLACEHOLDER, given_options, note_received, sampling_of
from difftest.engines.vllm import parallel, plugin
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.server import TAG

_FORCED = "difftest_forced"
_PARSERS = ("reasoning_parser", "reasoning_parser_plugin")
"""`LLM` takes these too, but parses no reply."""


def preload() -> None:
    preload_modules("vllm.entrypoints.launchers.api_server.entry", "vllm.entrypoints.generate.api_router")


def parse(words: list[str], config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return a line's options as JSON, and which of them and of the setup's own `names` only the server takes."""
    plugin.register()
    from vllm import LLM, EngineArgs

    parser = _parser()
    for action in (action for action in parser._actions if callable(action.type)):
        action.type = _keeping_json(action.type)
    args = given_options("vllm", parser, parser.parse_args, ["--model", PLACEHOLDER, *words], config)
    if (stray := args.pop("model_tag", None)) is not None:
        parser.error(f"unrecognized arguments: {stray}")
    args = json.loads(json.dumps(args, default=_plain))
    offline = {*inspect.signature(LLM).parameters, *(field.name for field in dataclasses.fields(EngineArgs))}
    check_arguments("vllm", names, offline | {action.dest for action in parser._actions})
    server_only = [name for name in (*args, *names) if name not in offline or name in _PARSERS]
    return {"args": args, "server_only": server_only, "cpu_route": on_cpu_route()}


def run(launch: Launch, arguments: dict[str, Any]) -> None:
    """Serve until the process is killed."""
    if launch.parallel.data > 1 and (unreadable := parallel.stay_on_loopback()):
        raise unreadable
    names = {adapter.folder: adapter.name for adapter in launch.adapters}
    with private_api("the server", "vllm"):  # `vllm serve` takes only text, and may start a frontend of another kind
        from vllm.entrypoints.common.cli_args import validate_parsed_serve_args
        from vllm.entrypoints.launchers.api_server.entry import run_server
        from vllm.entrypoints.openai.models.protocol import LoRAModulePath
        from vllm.v1.engine.input_processor import InputProcessor

        wrap(InputProcessor, "process_inputs", partial(_process_inputs, names, {}))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"  # the server's engine core is always another process
    arguments = arguments | (launch.server or {})
    arguments |= {"enable_trace_replay": True, "api_key": [arguments["api_key"]]}
    arguments["lora_modules"] = [LoRAModulePath(adapter.name, adapter.folder) for adapter in launch.adapters] or None
    parser = _parser()
    options, types = parser.parse_args([]), {action.dest: action.type for action in parser._actions}
    for name, value in arguments.items():
        convert = types.get(name) if isinstance(value, dict) else None
        setattr(options, name, convert(json.dumps(value)) if callable(convert) and convert is not str else value)
    validate_parsed_serve_args(options)
    importlib.import_module("uvloop").run(run_server(options))


def model_name(base: str, adapter: str) -> str:
    return adapter


def request_fields(index: int, forced: list[int]) -> dict[str, Any]:
    return {"vllm_xargs": {TAG: index} | ({_FORCED: forced} if forced else {})}


def _process_inputs(names: dict[str, str], folders: dict[int, str], original: Any, *args: Any, **kwargs: Any) -> Any:
    """Force the reply. That is done after vLLM's own handling of a trace, which would turn the end tokens off."""
    request = original(*args, **kwargs)
    parameters = request.sampling_params
    if parameters is not None and TAG in (extra := parameters.extra_args or {}):
        # A worker loads an adapter's folder the first time that it sees its number, and never reads its name.
        lora = request.lora_request
        adapter = lora and names.get(folder := folders.setdefault(lora.lora_int_id, lora.lora_path), folder)
        note_received(extra[TAG], sampling_of(parameters, parameters.seed), adapter)
        if _FORCED in extra:
            parameters.trace_decode_token_ids = extra[_FORCED] + extra[_FORCED][-1:] * parameters.max_tokens
            del parameters.trace_decode_token_ids[parameters.max_tokens :]
            parameters.structured_outputs = None
    return request


def _parser() -> Any:
    with private_api("the command line", "vllm"):  # `vllm serve` exits on an error, and does not return its options
        from vllm.entrypoints.common.cli_args import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))


def _keeping_json(convert: Any) -> Any:
    """Return a converter that checks a value as `convert` does, but leaves a config object as the JSON that gave it."""

    def checked(text: str) -> Any:
        value = convert(text)
        return json.loads(text) if dataclasses.is_dataclass(value) else value

    checked.__name__ = getattr(convert, "__name__", "value")  # argparse names the type in its errors
    return checked


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: item for field in dataclasses.fields(value) if (item := getattr(value, field.name))}
    return [*value] if isinstance(value, set) else str(value)
