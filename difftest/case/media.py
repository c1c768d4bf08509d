"""Find an input's images, audio and videos, which are local files or data URLs. Nothing is fetched from the network."""

import base64
import io
import mimetypes
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from difftest.case import locations
from difftest.case.model import Input
from difftest.case.place import Place
from difftest.case.text_file import is_file
from difftest.case.wording import describe
from difftest.trace.media import IMAGE, KINDS, MediaKind

_KIND_OF_PART = {part: kind for name, kind in KINDS.items() for part in (name, f"{name}_url", f"input_{name}")}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEY_OF_PART = {"text": "text", "thinking": "thinking", "refusal": "refusal", "tool_reference": "name"}
_MEDIA_KEY = re.compile(r"image|video|audio|file|url|path|uuid")


def with_media_found(item: Input, place: Place) -> Input:
    """Return the input with all its media listed by kind, in order, and a bare part for each in a chat.

    The parts are built anew, such as ``{type: image}``, because an engine would fetch any URL that was left in one.
    """
    listed = {
        kind: [_located(kind, given, place / kind.key / index) for index, given in enumerate(getattr(item, kind.key))]
        for kind in KINDS.values()
    }
    placed: dict[MediaKind, list[Path | str]] = {kind: [] for kind in listed}
    contents = (message["content"] for message in item.messages or () if isinstance(message["content"], list))
    types = [part["type"] for parts in contents for part in parts]
    # With a listed image for each part {type: image}, those parts only mark places, whatever else they hold.
    marks_only = {kind.name for kind, files in listed.items() if len(files) == types.count(kind.name)}

    def rebuilt(part: dict[str, Any], at: Place) -> dict[str, Any]:
        name = "text" if part["type"] in _TEXT_PARTS else part["type"]
        if name in _TEXT_KEY_OF_PART and isinstance(part.get(_TEXT_KEY_OF_PART[name]), str):
            # A template may read other keys, such as the languages of a translation.
            others = (key for key in part if key != "type" and part[key] is not None and not _MEDIA_KEY.search(key))
            return {"type": name} | {key: part[key] for key in others}
        if (kind := _KIND_OF_PART.get(name)) is None:
            raise at.invalid(
                f"difftest takes parts with text, an image, audio or a video, and not this {describe(part['type'])}."
            )
        keys = (f"{kind.name}_url", kind.name, f"input_{kind.name}", "url", "path")
        given = None if name in marks_only else next((part[key] for key in keys if part.get(key)), None)
        if given is None and not listed[kind]:
            raise at.invalid(
                f'this part has no {kind.name}. Give it the key "{keys[0]}", or list a file for it under "{kind.key}".'
            )
        placed[kind].append(listed[kind].pop(0) if given is None else _located(kind, given, at))
        return {"type": kind.name}

    messages = []
    for index, message in enumerate(item.messages or ()):
        if isinstance(parts := message["content"], list):
            at = place / "messages" / index / "content"
            message = message | {"content": [rebuilt(part, at / number) for number, part in enumerate(parts)]}
        messages.append(message)
    for kind, files in listed.items():
        if placed[kind] and files:
            raise (place / kind.key).invalid(
                f"the messages have no part {{type: {kind.name}}} for {len(files)} of these."
            )
    found = {kind.key: tuple(placed[kind] or files) for kind, files in listed.items()}
    return item.model_copy(update=found | {"messages": tuple(messages) or None})


def as_files(item: Input, stem: Path) -> dict[str, list[str]]:
    """Return an input's files, by their keys. A data URL is written to a file whose name starts with `stem`."""

    def as_file(kind: MediaKind, number: int, given: Path | str) -> Path:
        if isinstance(given, Path):
            return given
        content, suffix = _decoded(kind, given)
        path = stem.with_name(f"{stem.name}-{kind.name}-{number}{suffix}")
        path.write_bytes(content)
        return path

    return {
        kind.key: [str(as_file(kind, *numbered)) for numbered in enumerate(getattr(item, kind.key))]
        for kind in KINDS.values()
    }


def _located(kind: MediaKind, given: Any, place: Place) -> Path | str:
    if isinstance(given, dict) and isinstance(given.get("data"), str):  # OpenAI's `input_audio`
        given = f"data:{kind.name}/{given.get('format') or '*'};base64,{given['data']}"
    given = given.get("url") if isinstance(given, dict) else given
    if not isinstance(given, str | Path):
        raise place.invalid(f"expected {kind.one}'s path or data URL, found {describe(given)}.")
    text = str(given)
    if text.startswith("data:"):
        try:
            _decoded(kind, text)
        except (ValueError, OSError):
            example = f"data:{kind.media_type};base64,..."
            raise place.invalid(f'this data URL holds no {kind.name}. Expected "{example}".') from None
        return text
    if re.match(r"file:/", text, re.IGNORECASE):
        text = unquote(urlsplit(text).path)
    elif re.match(r"[a-z][a-z0-9+]+:/", text, re.IGNORECASE):  # `Path` drops the second slash
        raise place.invalid(
            f"the {kind.name} is a URL, and difftest fetches nothing from the network for an input. "
            "Download it and give its path, or give a data URL."
        )
    return locations.existing_file(text if is_file(place.path(text)) else text.replace("\\", "/"), place)


def _decoded(kind: MediaKind, url: str) -> tuple[bytes, str]:
    """Return the bytes of a data URL, and the suffix for their file."""
    header, _, data = url.partition(";base64,")
    if not (content := base64.b64decode(unquote(data))):
        raise ValueError("no data")
    if kind is not IMAGE:  # their decoders go by the content, and run in the reference's interpreter
        return content, mimetypes.guess_extension(header.removeprefix("data:")) or ""
    from PIL import Image

    with Image.open(io.BytesIO(content)) as image:
        return content, f".{str(image.format).lower()}"
