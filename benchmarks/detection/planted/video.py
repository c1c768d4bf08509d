"""Faults in how vLLM reads a video. They are planted before the engine starts."""

from __future__ import annotations

from typing import Any

from benchmarks.detection.planted.parts import around


def frame_rate_doubled() -> None:
    from vllm.multimodal.media import VideoMediaIO

    def load(original: Any, io: Any, data: bytes) -> Any:
        (result := original(io, data)).media[1]["fps"] *= 2
        return result

    around(VideoMediaIO, "load_bytes", load)


def frame_interval_assumed() -> None:
    """The decoder reads the file rightly, and the processor then takes it to have 24 frames a second."""
    from transformers.video_utils import VideoMetadata

    VideoMetadata.sampled_fps = property(lambda metadata: 24.0)
