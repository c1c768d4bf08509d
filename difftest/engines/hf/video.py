"""Decode videos with PyAV, and sample their frames as transformers' video processor does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from difftest.errors import MissingExtra
from difftest.trace.video import Frames, Sampled

_USUAL_RATE, _FEWEST_FRAMES = 2, 4
"""About how the engines sample where the checkpoint does not say. It only sizes the run, until they are asked."""


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise MissingExtra.of("Videos need PyAV.", "av>=14.1") from None
    return av


def sample(path: str, processor: Any) -> Sampled:
    """Return the frames that transformers takes from the file by default."""
    with _opened(path) as (container, stream):
        # Many containers do not state their number of frames.
        total = sum(bool(packet.size and not packet.is_discard) for packet in container.demux(stream))
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        size = stream.height, stream.width
    if not (total and fps):
        raise ValueError("it has no frames, or no frame rate")
    frames, sampler = Frames(total=total, fps=fps, indices=[*range(total)]), processor.video_processor
    if prescribed := bool(getattr(sampler, "do_sample_frames", False)):
        settings = {name: getattr(sampler, name, None) for name in sampler.valid_kwargs.__annotations__}
        frames.indices = [*map(int, sampler.sample_frames(metadata=metadata(frames, None, *size), **settings))]
    usual = min(total, max(_FEWEST_FRAMES, 2 * math.floor(total / fps * _USUAL_RATE / 2)))
    used = frames.indices if prescribed else np.linspace(0, total - 1, usual, dtype=int).tolist()
    return Sampled(reference=frames, prescribed=prescribed, used=used)


def decode(path: str, indices: list[int]) -> np.ndarray:
    """Return these frames as [frames, height, width, 3], upright as a player shows them."""
    wanted, found = set(indices), {}
    with _opened(path) as (container, stream):
        for index, frame in zip(range(max(wanted) + 1), container.decode(stream), strict=False):
            if index in wanted:
                found[index] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    if missing := wanted - found.keys():
        raise ValueError(f"it ends before frame {min(missing)}")
    return np.stack([found[index] for index in indices])


def metadata(frames: Frames, used: list[int] | None, height: int, width: int) -> Any:
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        total_num_frames=frames.total,
        fps=frames.fps,
        duration=frames.total / frames.fps,
        height=height,
        width=width,
        frames_indices=used and [*used],  # a processor may pad the list in place
    )


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    av = pyav()
    try:
        # A playlist is a video to FFmpeg, and could otherwise name other files or URLs to fetch.
        with Path(path).open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
