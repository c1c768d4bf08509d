"""Find an input's images, which are local files or data URLs. Nothing is fetched from the network."""

import base64
import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from difftest.case import locations
from difftest.case.model import Input
from difftest.case.place import Place
from difftest.case.text_file import is_file
from difftest.case.wording import describe

_IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEY_OF_PART = {"text": "text", "thinking": "thinking", "refusal": "refusal", "tool_reference": "name"}
_MEDIA_KEY = re.compile(r"image|video|audio|file|url|path|uuid")


def with_images_found(item: Input, place: Place) -> Input:
    """Return the input with all its images in `images`, in order, and a bare ``{type: image}`` for each in a chat.

    The parts are built anew, because an engine would fetch any URL that was left in one.
    """
    listed = [_located(image, place / "images" / index) for index, image in enumerate(item.images)]
    placed: list[Path | str] = []
    contents = (message["content"] for message in item.messages or () if isinstance(message["content"], list))
    # With a listed image for each part {type: image}, those parts only mark places, whatever else they hold.
    marks_only = len(listed) == sum(part["type"] == "image" for parts in contents for part in parts)

    def rebuilt(part: dict[str, Any], at: Place) -> dict[str, Any]:
        kind = "text" if part["type"] in _TEXT_PARTS else part["type"]
        if kind in _TEXT_KEY_OF_PART and isinstance(part.get(_TEXT_KEY_OF_PART[kind]), str):
            # A template may read other keys, such as the languages of a translation.
            others = (key for key in part if key != "type" and part[key] is not None and not _MEDIA_KEY.search(key))
            return {"type": kind} | {key: part[key] for key in others}
        if kind not in _IMAGE_PARTS:
            raise at.invalid(f"difftest takes parts with text or an image, and not this {describe(part['type'])}.")
        given = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), None)
        given = None if marks_only and kind == "image" else given
        if given is None and not listed:
            raise at.invalid('this part has no image. Give it an "image_url", or list a file for it under "images".')
        placed.append(listed.pop(0) if given is None else _located(given, at))
        return {"type": "image"}

    messages = []
    for index, message in enumerate(item.messages or ()):
        if isinstance(parts := message["content"], list):
            at = place / "messages" / index / "content"
            message = message | {"content": [rebuilt(part, at / number) for number, part in enumerate(parts)]}
        messages.append(message)
    if placed and listed:
        raise (place / "images").invalid(f"the messages have no part {{type: image}} for {len(listed)} of these.")
    return item.model_copy(update={"images": tuple(placed or listed), "messages": tuple(messages) or None})


def as_file(image: Path | str, stem: Path) -> Path:
    """Return an image's file. A data URL is first written to `stem`, with the suffix of its format."""
    if isinstance(image, Path):
        return image
    content, kind = _decoded(image)
    path = stem.with_name(f"{stem.name}.{kind}")
    path.write_bytes(content)
    return path


def _located(image: Any, place: Place) -> Path | str:
    image = image.get("url") if isinstance(image, dict) else image
    if not isinstance(image, str | Path):
        raise place.invalid(f"expected an image's path or data URL, found {describe(image)}.")
    text = str(image)
    if text.startswith("data:"):
        try:
            _decoded(text)
        except (ValueError, OSError):
            raise place.invalid('this data URL holds no image. Expected "data:image/png;base64,...".') from None
        return text
    if re.match(r"file:/", text, re.IGNORECASE):
        text = unquote(urlsplit(text).path)
    elif re.match(r"[a-z][a-z0-9+]+:/", text, re.IGNORECASE):  # `Path` drops the second slash
        raise place.invalid(
            "the image is a URL, and difftest fetches nothing from the network for an input. "
            "Download it and give its path, or give a data URL."
        )
    return locations.existing_file(text if is_file(place.path(text)) else text.replace("\\", "/"), place)


def _decoded(url: str) -> tuple[bytes, str]:
    """Return the bytes of a data URL, and the name of their image format."""
    from PIL import Image

    content = base64.b64decode(unquote(url.partition(";base64,")[2]))
    with Image.open(io.BytesIO(content)) as image:
        return content, str(image.format).lower()
