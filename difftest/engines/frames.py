"""Observe which frames an engine takes from the videos of a request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.observe.wrapping import wrapped
from difftest.trace.video import Frames


class FrameWatch:
    """The frames that an engine decodes, and those of them that its transformers processor then keeps."""

    def __init__(self) -> None:
        self._decoded: dict[bytes, Frames] = {}
        self._kept: list[list[int]] = []

    def decoded(self, content: bytes, total: int, fps: float, indices: Iterable[int]) -> None:
        """Record frames that the engine decoded from the file with this content."""
        self._decoded[content] = Frames(total=int(total), fps=float(fps), indices=[*map(int, indices)])

    @contextmanager
    def over_processor(self) -> Iterator[None]:
        """Watch transformers' video processor, which may sample again from the frames that the engine gives it."""
        from transformers.video_processing_utils import BaseVideoProcessor

        def sample(original: Any, *args: Any, **kwargs: Any) -> Any:
            videos, metadata = original(*args, **kwargs)
            if kwargs.get("do_sample_frames"):
                self._kept += [[*map(int, video.frames_indices)] for video in metadata]
            return videos, metadata

        with wrapped(BaseVideoProcessor, "_decode_and_sample_videos", sample):
            yield

    def frames(self, paths: list[str]) -> list[Frames]:
        """Return the frames of each file, or nothing unless the engine decoded them all."""
        found = [frames for path in paths if (frames := self._decoded.get(Path(path).read_bytes()))]
        if len(found) < len(paths):
            return []
        if len(self._kept) != len(found):
            return found
        return [
            replace(frames, indices=[frames.indices[index] for index in kept if index < len(frames.indices)])
            for frames, kept in zip(found, self._kept, strict=True)
        ]
