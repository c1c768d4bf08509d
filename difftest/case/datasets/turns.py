"""Convert the conversations of ShareGPT and Alpaca to messages, and cut a conversation before its answer."""

import re
from typing import Any

from difftest.case import json_text
from difftest.case.place import Place
from difftest.case.wording import describe, unknown

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    "system": "system",
    **dict.fromkeys(("observation", "tool"), "tool"),
    "function_call": "assistant",
}


def message(turn: Any, place: Place) -> Any:
    """Convert a ShareGPT turn, ``{from: human, value: Hi}``. Return any other value as it is."""
    if not isinstance(turn, dict) or "from" not in turn or "role" in turn:
        return turn
    speaker = str(turn["from"]).strip().lower()
    if speaker not in _ROLES:
        raise place.invalid(unknown("speaker", speaker, _ROLES))
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": turn.get("value")}
    return {"role": _ROLES[speaker], "content": turn.get("value")}


def history(pairs: Any, place: Place) -> list[dict[str, Any]]:
    """Convert Alpaca's earlier turns, a list of ``[question, answer]``."""
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise place.invalid(f"expected a list of [question, answer], found {describe(pairs)}.")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(_SPEAKERS, pair, strict=True)]


_SPEAKERS = ("user", "assistant")


def role_of(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, dict) else None


def without_answer(messages: list[Any]) -> list[Any]:
    """Drop the assistant's last turns. They are what the model is to write, and SGLang would make one a user's."""
    end = len(messages)
    while end > 1 and role_of(messages[end - 1]) == "assistant":
        end -= 1
    return messages[:end]


def with_placeholders(messages: list[Any], files: dict[str, int]) -> list[Any]:
    """Turn LLaVA's marks, such as ``<image>``, into parts, for each kind of media with one mark for each file."""
    texts = {id(turn): turn["content"] for turn in messages if role_of(turn) and isinstance(turn.get("content"), str)}
    marked = [kind for kind, count in files.items() if 0 < count == sum(t.count(f"<{kind}>") for t in texts.values())]
    if not marked:
        return messages

    def in_parts(turn: Any) -> Any:
        if len(pieces := re.split(f"<({'|'.join(marked)})>", texts.get(id(turn), ""))) == 1:
            return turn
        parts = ({"type": text} if n % 2 else {"type": "text", "text": text} for n, text in enumerate(pieces) if text)
        return turn | {"content": [*parts]}

    return [*map(in_parts, messages)]


def lists_files(value: Any) -> bool:
    """Return whether `value` is JSON text for one file or several, and not a file name such as ``[1].png``."""
    return isinstance(value, str) and re.match(r'\s*(\[\s*["{\]]|\{\s*")', value) is not None


def decoded(value: Any, place: Place) -> Any:
    """Decode a list or a mapping that a cell holds as JSON text. Return any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json_text.loads(value)
    except json_text.DuplicateKey as error:
        raise place.invalid(str(error)) from None
    except (ValueError, RecursionError):
        raise place.invalid(f"expected JSON, with double quotes, found {describe(value)}.") from None
