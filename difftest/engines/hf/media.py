"""Read media files as transformers' processors take them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from difftest.engines.hf import audio, video
from difftest.errors import BadUsage, stop_if_exhausted
from difftest.trace.media import KINDS
from difftest.trace.plan import PlannedInput


@dataclass(frozen=True)
class Loaded:
    """An input's files of one kind, decoded."""

    items: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    """The processor's keyword arguments that go with them, such as a sampling rate."""


def load(planned: PlannedInput, processor: Any) -> dict[str, Loaded]:
    """Decode the input's files, by kind."""
    loaded = {}
    for name in planned.media_by_kind:
        with _reading(planned, name):
            loaded[name] = _LOADERS[name](planned, processor)
    return loaded


def with_frames(planned: PlannedInput, processor: Any) -> PlannedInput:
    """Return the input with the frames that transformers takes from its videos."""
    with _reading(planned, "video"):
        return replace(planned, frames=[video.sample(path, processor) for path in planned.videos])


@contextmanager
def _reading(planned: PlannedInput, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        stop_if_exhausted(error)
        paths = planned.media_by_kind[kind]
        which = paths[0] if len(paths) == 1 else f"one of {', '.join(paths)}"
        raise BadUsage(f'Input "{planned.name}": {which} cannot be read as {KINDS[kind].one} ({error}).') from error


def _images(planned: PlannedInput, processor: Any) -> Loaded:
    from transformers.image_utils import load_image

    return Loaded([*map(load_image, planned.images)])


def _audio(planned: PlannedInput, processor: Any) -> Loaded:
    rate = audio.extractor_of(processor).sampling_rate
    return Loaded([audio.read(path, rate) for path in planned.audio], {"sampling_rate": rate})


def _videos(planned: PlannedInput, processor: Any) -> Loaded:
    clips = [video.decode(path, frames.used) for path, frames in zip(planned.videos, planned.frames, strict=True)]
    pairs = zip(planned.frames, clips, strict=True)
    metadata = [video.metadata(frames.reference, frames.used, *clip.shape[1:3]) for frames, clip in pairs]
    return Loaded(clips, {"video_metadata": metadata, "do_sample_frames": False})


_LOADERS: dict[str, Callable[[PlannedInput, Any], Loaded]] = {"image": _images, "audio": _audio, "video": _videos}
