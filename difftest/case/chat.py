"""Validate messages, tools and template variables, and bring them into the form that transformers' templates take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from difftest.case import json_text
from difftest.case.wording import describe, quote
from difftest.trace.media import KINDS

# transformers and the engines take these as arguments of their own, and no two of them in the same way.
_NOT_VARIABLES = (
    *("add_generation_prompt", "continue_final_message", "chat_template", "conversation", "messages", "tools"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "processor_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
_KEYS_OF_PARTS = ("text", *(key for kind in KINDS for key in (kind, f"{kind}_url", f"input_{kind}")))


def _from_json(value: Any) -> Any:
    """Decode a value that is given as JSON text, as OpenAI's API and many data sets do."""
    if not isinstance(value, str):
        return value
    try:
        return json_text.loads(value)
    except json_text.DuplicateKey:
        raise
    except (ValueError, RecursionError):
        raise ValueError(f"expected JSON, found {describe(value)}.") from None


def _function(entry: Any, example: str) -> dict[str, Any]:
    """Return a tool or a tool call with the wrapper ``{type: function, function: ...}``, which data sets leave out."""
    if isinstance(entry, dict) and "function" not in entry:
        outer = {key: entry[key] for key in ("id", "type") if key in entry}
        entry = outer | {"function": {key: value for key, value in entry.items() if key not in outer}}
    function = entry.get("function") if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f'expected a function with a "name", as in {example}.')
    if entry.get("type", "function") != "function":
        raise ValueError(f'the engines take only the type "function", found {describe(entry["type"])}.')
    return entry if "type" in entry else {"type": "function"} | entry


def _tool(tool: Any) -> dict[str, Any]:
    # SGLang's request puts "type" first. The order of keys means nothing, but a template prints it.
    return {"type": "function"} | _function(tool, "{type: function, function: {name: add, parameters: {...}}}")


def _tool_call(call: Any) -> dict[str, Any]:
    call = _function(call, "{type: function, function: {name: add, arguments: {a: 1}}}")
    arguments = _from_json(call["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError(f'the "arguments" of a tool call must be a mapping, found {describe(arguments)}.')
    return call | {"function": call["function"] | {"arguments": arguments}}


def _part(part: Any) -> dict[str, Any]:
    # Many templates also take bare text as a part, or go by a part's key.
    part = {"text": part} if isinstance(part, str) else part
    if isinstance(part, dict) and part.get("type") is None:
        part = part | {"type": next((key for key in _KEYS_OF_PARTS if key in part), None)}
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise ValueError(f'a content part needs a "type", as in {{type: text, text: Hello}}, found {describe(part)}.')
    if part["type"] == "text" and not isinstance(part.get("text"), str):
        raise ValueError('a part of type "text" needs "text".')
    return part


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" in message and message.get("content") is None:
        message = message | {"content": ""}  # which is what both engines give a template
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"].strip():
        raise ValueError('a message needs a "role", as in {role: user, content: Hello}.')
    if calls := _from_json(message.pop("tool_calls", None)):
        message["tool_calls"] = [*map(_tool_call, calls if isinstance(calls, list) else [calls])]
    if isinstance(message.get("content"), list):
        message["content"] = [*map(_part, message["content"])]
    elif not isinstance(message.get("content"), str):
        raise ValueError('a message needs "content" that is text or a list of parts.')
    return message


def _variables(variables: dict[str, Any]) -> dict[str, Any]:
    if name := next((name for name in variables if name in _NOT_VARIABLES), None):
        raise ValueError(f"{quote(name)} is an argument of the rendering, not a variable of the template. Remove it.")
    return variables


Messages = Annotated[tuple[Annotated[dict[str, Any], AfterValidator(_message)], ...], Field(min_length=1)]
Tools = Annotated[tuple[Annotated[dict[str, Any], BeforeValidator(_tool)], ...], BeforeValidator(_from_json)]
TemplateVariables = Annotated[dict[str, Any], BeforeValidator(_from_json), AfterValidator(_variables)]
