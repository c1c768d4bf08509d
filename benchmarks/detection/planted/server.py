"""Faults in an engine's OpenAI-compatible server. A patch's `before_start` calls one with the engine's name."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Callable
from typing import Any

_HERMES = "vllm.tool_parsers.hermes_tool_parser:Hermes2ProToolParser"
_QWEN = "sglang.srt.function_call.qwen25_detector:Qwen25Detector"
_CHAT_REQUEST = {
    "vllm": "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
    "sglang": "sglang.srt.entrypoints.openai.protocol:ChatCompletionRequest",
}
_REASONING = "sglang.srt.parser.reasoning_parser:ReasoningParser"


def argument_lost(engine: str) -> None:
    def without_last(arguments: str) -> str:
        return json.dumps(dict([*json.loads(arguments).items()][:-1]))

    def in_vllm(result: Any) -> None:
        for call in result.tool_calls[:1]:
            call.function.arguments = without_last(call.function.arguments)

    def in_sglang(result: Any) -> None:
        for call in result.calls[:1]:
            call.parameters = without_last(call.parameters)

    _after(
        *{"vllm": (_HERMES, "extract_tool_calls", in_vllm), "sglang": (_QWEN, "detect_and_parse", in_sglang)}[engine]
    )


def streamed_digit_lost(engine: str) -> None:
    def in_sglang(result: Any) -> None:
        for call in result.calls:
            call.parameters = call.parameters.replace("3", "")

    if engine == "vllm":
        _after(_HERMES, "_compute_args_diff", lambda text: text and text.replace("3", ""))
    else:
        _after(_QWEN, "parse_streaming_increment", in_sglang)


def reasoning_repeated(engine: str) -> None:
    where = {
        "vllm": ("vllm.parser.abstract_parser:DelegatingParser", "parse"),
        "sglang": (_REASONING, "parse_non_stream"),
    }
    _after(*where[engine], lambda parts: (parts[0], (parts[0] or "") + (parts[1] or ""), *parts[2:]))


def default_top_k_ignored(engine: str) -> None:
    where = {
        "vllm": ("vllm.config.model:ModelConfig", "get_diff_sampling_param"),
        "sglang": ("sglang.srt.configs.model_config:ModelConfig", "get_default_sampling_params"),
    }
    _after(*where[engine], lambda defaults: {name: value for name, value in defaults.items() if name != "top_k"})


def template_variables_ignored(engine: str) -> None:
    def without(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.chat_template_kwargs = None
        return original(serving, request, *args, **kwargs)

    where = {
        "vllm": ("vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat", "create_chat_completion"),
        "sglang": ("sglang.srt.entrypoints.openai.serving_chat:OpenAIServingChat", "handle_request"),
    }
    _around(*where[engine], without)


def zero_temperature_lost(engine: str) -> None:
    def without(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.temperature = request.temperature or None
        return original(request, *args, **kwargs)

    _around(_CHAT_REQUEST[engine], "to_sampling_params", without)


def stop_strings_lost(engine: str) -> None:
    def in_vllm(parameters: Any) -> None:
        parameters.stop = []

    change = in_vllm if engine == "vllm" else lambda parameters: parameters | {"stop": None}
    _after(_CHAT_REQUEST[engine], "to_sampling_params", change)


def earlier_arguments_left_as_text(engine: str) -> None:
    where = {
        "vllm": ("vllm.renderers.chat_utils.chat_message", "_postprocess_messages"),
        "sglang": ("sglang.srt.entrypoints.openai.serving_chat", "normalize_assistant_tool_call_arguments"),
    }
    _around(*where[engine], lambda *unused, **more: None)


def text_before_call_lost(engine: str) -> None:
    def in_vllm(result: Any) -> None:
        result.content = None if result.tool_calls else result.content

    def in_sglang(result: Any) -> None:
        result.normal_text = "" if result.calls else result.normal_text

    _after(
        *{"vllm": (_HERMES, "extract_tool_calls", in_vllm), "sglang": (_QWEN, "detect_and_parse", in_sglang)}[engine]
    )


def adapters_share_an_id(engine: str) -> None:
    ids: list[Any] = []

    def in_vllm(adapter: Any) -> None:
        if adapter is not None:
            adapter.lora_int_id = 1

    async def in_sglang(original: Any, *args: Any) -> Any:
        ids.append(await original(*args))
        return ids[0]

    if engine == "vllm":
        _after("vllm.entrypoints.serve.engine.serving:BaseServing", "_maybe_get_adapters", in_vllm)
    else:
        _around("sglang.srt.lora.lora_registry:LoRARegistry", "acquire", in_sglang)


def min_p_lost(engine: str) -> None:
    def without(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.min_p = None
        return original(request, *args, **kwargs)

    _around(_CHAT_REQUEST[engine], "to_sampling_params", without)


def calls_share_a_name(engine: str) -> None:
    def in_vllm(result: Any) -> None:
        for call in result.tool_calls:
            call.function.name = result.tool_calls[0].function.name

    def in_sglang(result: Any) -> None:
        for call in result.calls:
            call.name = result.calls[0].name

    _after(
        *{"vllm": (_HERMES, "extract_tool_calls", in_vllm), "sglang": (_QWEN, "detect_and_parse", in_sglang)}[engine]
    )


def completion_cut(engine: str) -> None:
    def cut(response: Any) -> None:
        for choice in response.choices:
            choice.text = choice.text[:-1]

    where = {
        "vllm": ("vllm.entrypoints.openai.completion.serving", "request_output_to_completion_response"),
        "sglang": ("sglang.srt.entrypoints.openai.serving_completions", "_build_completion_response"),
    }
    _after(f"{where[engine][0]}:OpenAIServingCompletion", where[engine][1], cut)


def _after(owner: str, name: str, change: Callable[[Any], Any]) -> None:
    """Pass a method's result to `change`, which edits it or returns another."""

    def changed(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        return result if (other := change(result)) is None else other

    _around(owner, name, changed)


def _around(owner: str, name: str, around: Callable[..., Any]) -> None:
    original = getattr(kind := pkgutil.resolve_name(owner), name)
    setattr(kind, name, lambda *args, **kwargs: around(original, *args, **kwargs))
