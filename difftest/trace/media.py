"""The kinds of media that an input can carry beside its text."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MediaKind:
    name: str
    """Its name in `modalities`, and the type of the part that marks its place in a chat."""
    key: str
    """The key of an input that lists its files. transformers' processors have an argument of the same name."""
    one: str
    """How a message refers to one file."""
    media_type: str
    """The type of a file whose suffix does not tell."""


IMAGE = MediaKind("image", "images", "an image", "image/png")
AUDIO = MediaKind("audio", "audio", "an audio clip", "audio/wav")
VIDEO = MediaKind("video", "videos", "a video", "video/mp4")
KINDS = {kind.name: kind for kind in (IMAGE, AUDIO, VIDEO)}
