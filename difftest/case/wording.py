"""Phrases shared by the error messages about cases."""

import difflib
import json
from collections.abc import Iterable
from typing import Any


def quote(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False).encode(errors="backslashreplace").decode()


def describe(value: Any) -> str:
    """Return a short description of `value`, to follow the word "found" in a message."""
    if value is None:
        return "nothing"
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, str):
        return quote(value if len(value) <= 60 else value[:57] + "...")
    return str(value).lower()[:60]


def closest(word: str, known: Iterable[str]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:100], by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    """Return the message for an unknown `word`, with the closest known name or else the full list."""
    names = list(dict.fromkeys(known))
    match = closest(word, names)
    advice = f"Did you mean {quote(match)}?" if match else f"Choose from: {', '.join(names)}."
    return f"unknown {kind} {describe(word)}. {advice}"
